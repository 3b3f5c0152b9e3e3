"""`serve`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ggufsmith.cli.options import AnyModel, with_options
from ggufsmith.cli.running import draft_options, load, loading_options
from ggufsmith.errors import Error, import_extra, printable
from ggufsmith.quantities import byte_count, human_bytes

_KEY_VARIABLE = "GGUFSMITH_API_KEY"


@with_options(draft_options, loading_options)
def serve(
    model: AnyModel,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar=_KEY_VARIABLE, help="Require this key.")
    ] = None,
    parallel: Annotated[int, Option(metavar="N", help="Most sequences that share a step.")] = 16,
    max_queue: Annotated[int, Option(metavar="N", help="Most sequences that may wait.")] = 128,
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest request.")] = "2MB",
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this web page in. May be repeated.")
    ] = None,
    **options: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's interface."""
    for module in ("fastapi", "uvicorn"):
        import_extra(module, extra="serve", purpose="serve")
    from ggufsmith.container import whole_path
    from ggufsmith.files import name_as_text
    from ggufsmith.quantities import checked
    from ggufsmith.serve.access import as_browsers_send
    from ggufsmith.serve.app import ServerConfig
    from ggufsmith.serve.server import Server, base_url, listen

    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key  # click skips ""
    if api_key is not None and not api_key.strip():
        way_out = (
            f"give a key, or to serve without one, leave out --api-key and unset {_KEY_VARIABLE}"
        )
        raise Error("the API key is empty", way_out)
    config = ServerConfig(
        name=name_as_text(whole_path(Path(model).absolute()).name).removesuffix(".gguf"),
        api_key=api_key and api_key.strip(),  # a secret's file often ends in a newline
        max_queue=checked("--max-queue", max_queue, int, 0),
        max_body=byte_count(max_body, "--max-body"),
        origins=tuple(map(as_browsers_send, allow_origin or ())),
        log=_log,
    )
    with listen(host, port, api_key) as listener, load(model, options, parallel=parallel) as loaded:
        loaded.tokenizer.encode("Built now, so that the first request need not wait.")
        most = human_bytes(loaded.cache_bytes)
        cache = f"; the KV cache grows as needed, up to {most} (--cache-bytes sets this)"
        print(
            f"Serving {printable(config.name)} at {base_url(listener)} with a context of "
            f"{loaded.context:,}{'' if loaded._embedder else cache}",
            file=sys.stderr,
        )
        sys.setswitchinterval(0.001)  # a thread that tokenizes gives way sooner to the others
        Server(loaded, config).run([listener])


def _log(line: str) -> None:
    """Past `sys.stderr`, whose lock a thread would hold for as long as a pipe is full."""
    os.write(2, f"{line}\n".encode(errors="replace"))
