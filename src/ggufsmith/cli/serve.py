"""`serve`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ggufsmith.cli.options import AnyModel, with_options
from ggufsmith.cli.running import load, loading_options
from ggufsmith.errors import import_extra, printable
from ggufsmith.quantities import byte_count, human_bytes


@with_options(loading_options)
def serve(
    model: AnyModel,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="GGUFSMITH_API_KEY", help="Require this key.")
    ] = None,
    parallel: Annotated[int, Option(metavar="N", help="Most sequences that share a step.")] = 16,
    max_queue: Annotated[int, Option(metavar="N", help="Most sequences that may wait.")] = 128,
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest request.")] = "2MB",
    **options: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's interface."""
    for module in ("fastapi", "uvicorn"):
        import_extra(module, extra="serve", purpose="serve")
    from ggufsmith.container import whole_path
    from ggufsmith.quantities import checked
    from ggufsmith.serve.app import ServerConfig
    from ggufsmith.serve.server import Server, base_url, listen

    config = ServerConfig(
        name=whole_path(Path(model).absolute()).name.removesuffix(".gguf"),
        api_key=api_key and api_key.strip(),  # a secret's file often ends in a newline
        max_queue=checked("--max-queue", max_queue, int, 0),
        max_body=byte_count(max_body, "--max-body"),
    )
    with listen(host, port, api_key) as listener, load(model, options, parallel=parallel) as loaded:
        loaded.tokenizer.encode("Built now, so that the first request need not wait.")
        print(
            f"Serving {printable(config.name)} at {base_url(listener)} with a context of "
            f"{loaded.context:,} and up to {human_bytes(loaded.cache_bytes)} of KV cache",
            file=sys.stderr,
        )
        Server(loaded, config).run([listener])
