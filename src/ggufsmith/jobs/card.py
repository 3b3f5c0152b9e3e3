"""A model card from a manifest. Whatever came from the source stays text in it."""

import html
import re
import shlex
from typing import Any
from urllib.parse import quote

import yaml

from ggufsmith.calibrate import SELF
from ggufsmith.checkpoint.general import size_label
from ggufsmith.convert.options import FIT
from ggufsmith.errors import printable
from ggufsmith.quant.mixes import MIXES
from ggufsmith.quantities import human_bytes, round_up

PLOT = "quality.svg"
_USUAL_TYPE, _USUAL_BITS = "Q4_K_M", 4.85
# Markdown's own marks, and the beginnings of what it turns into links unasked.
_ACTIVE = re.compile(r"[\\`*\[\]()!|#~${}@]|\b_|_\b|:(?=/)|(?<=www)\.", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[A-Za-z0-9][\w.+-]{0,63}", re.ASCII)
_PLAIN_LINK = re.compile(r"https://[\w./%#?=&~+-]{1,300}", re.ASCII)
# The Hub takes only the licences on its list. These are the ones that language models tend to have.
_HUB_LICENCES = re.compile(
    r"apache-2\.0|mit|bsd-[23]-clause|[al]?gpl-3\.0|gpl-2\.0|mpl-2\.0|cc0-1\.0|unlicense"
    r"|cc-by(-nc)?(-sa|-nd)?-4\.0|openrail|(bigcode|bigscience|creativeml)-openrail-m"
    r"|gemma|llama(2|3|3\.[123]|4)|other|unknown"
)


def card(manifest: dict[str, Any], for_ollama: str | None) -> str:
    """`for_ollama` is the file that the Modelfile names, if there is one."""
    sections = [
        f"---\n{yaml.safe_dump(_front_matter(manifest), sort_keys=False)}---",
        f"# {_text(manifest['name'])} in GGUF",
        *_choice(manifest),
        "## Files",
        _file_table(manifest),
        *_quality(manifest),
        "## Running",
        *_commands(manifest, for_ollama),
        "## About this model",
        "\n".join(f"- {fact}" for fact in _facts(manifest)),
        "`manifest.json` has each file's size and SHA-256.",
    ]
    return "\n\n".join(sections) + "\n"


def usual_output(outputs: list[dict[str, Any]]) -> dict[str, Any]:
    """The one that the commands and the Modelfile name."""
    usual = [output for output in outputs if output["type"] == _USUAL_TYPE]
    return min(usual or outputs, key=lambda output: abs(output["bits_per_weight"] - _USUAL_BITS))


def fit_of(output: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The run that it was made for, if any."""
    return manifest["fit"] if output["type"].startswith(FIT) else None


def _text(value: object) -> str:
    escaped = _ACTIVE.sub(lambda mark: "\\" + mark[0], printable(str(value)[:300]))
    return html.escape(escaped, quote=False)


def _front_matter(manifest: dict[str, Any]) -> dict[str, Any]:
    """The Hub refuses an upload whose fields have an odd form, so only plain ones are passed on."""
    forms = {"license": _PLAIN_WORD, "license_name": _PLAIN_WORD, "license_link": _PLAIN_LINK}
    stated = {key: (manifest[key] or "").replace(" AND ", "-and-") for key in forms}
    fields = {key: text for key, text in stated.items() if forms[key].fullmatch(text)}
    fields |= {key: fields[key].lower() for key in fields.keys() - {"license_link"}}
    licence = fields.get("license")
    is_from_hub = manifest["source_is_repo"] and not manifest["source_file"]  # from its card
    is_from_hub = is_from_hub and stated["license"] == manifest["license"]
    if licence and not (is_from_hub or _HUB_LICENCES.fullmatch(licence)):
        fields |= {"license": "other", "license_name": fields.get("license_name", licence)}
    if "license_name" in fields:
        fields["license_name"] = re.sub("[_+]", "-", fields["license_name"])
    if manifest["source_is_repo"]:
        fields |= {"base_model": manifest["source"], "base_model_relation": "quantized"}
    elif manifest["adapter_base_is_repo"]:
        fields |= {"base_model": manifest["adapter_base"], "base_model_relation": "finetune"}
    if languages := [code for code in manifest["languages"] if re.fullmatch("[a-z]{2,3}", code)]:
        fields["language"] = languages
    tags = ["gguf", "ggufsmith"] + ["conversational"] * manifest["has_chat_template"]
    task = "feature-extraction" if manifest["embedder"] else "text-generation"
    return fields | {"pipeline_tag": task, "tags": tags}


def _choice(manifest: dict[str, Any]) -> list[str]:
    """Which file to pick for how much memory."""
    outputs = manifest["outputs"]
    if not outputs[0]["memory"]:
        return []
    least, *others = sorted(outputs, key=lambda output: output["memory"][0]["bytes"])
    worth = [least]
    for output in others:  # one that needs more and measures worse is never the pick
        if not output["quality"] or output["quality"]["kl"] < worth[-1]["quality"]["kl"]:
            worth.append(output)
    titles = [f"Memory for {need['context']:,} tokens" for need in outputs[0]["memory"]]
    rows = [[*(_at_least(need["bytes"]) for need in o["memory"]), _link(o)] for o in worth]
    advice = "The memory is ggufsmith's estimate of its peak on a CPU, with that much text in the "
    advice += "context; other runtimes differ."
    if fit := manifest["fit"]:
        advice += f" A `fit-` file runs in the memory that it names with {fit['context']:,} tokens"
        advice += f" and a `{fit['cache_type']}` KV cache" * (fit["cache_type"] != "f16")
        advice += f", which in llama.cpp is `{shlex.join(_fit_options(fit)[1])}`."
    if len(worth) < len(outputs):
        advice += " Files that need more than one of these and measure worse are left out."
    lead = ["Take the last file that fits in your free memory."] * (len(worth) > 1)
    return ["## Which file to pick", *lead, _table([*titles, "File"], rows), advice]


def _at_least(count: int) -> str:
    """Rounded up to three digits."""
    return human_bytes(round_up(count, 10 ** max(0, len(str(count)) - 3)))


def _link(output: dict[str, Any], text: str = "") -> str:
    name, count = output["files"][0]["name"], len(output["files"])
    return f"[{_text(text or name)}]({quote(name)})" + f", in {count} parts" * (count > 1)


def _table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _facts(manifest: dict[str, Any]) -> list[str]:
    source = _text(manifest["source"])
    if manifest["source_is_repo"]:
        link = f"https://huggingface.co/{quote(manifest['source'])}"
        source = f"[{source}]({link})"
    if manifest["revision"]:
        source += f", at revision {_text(manifest['revision'])}"
    if manifest["adapter_base"]:
        source += f", merged into {_text(manifest['adapter_base'])}"
    licence = manifest["license_name"] or manifest["license"] or "the source states none"
    facts = [
        f"Source: {source}",
        f"Licence: {_text(licence)}",
        f"Architecture: {_text(manifest['architecture'])}, with "
        f"{size_label(manifest['parameters'])} parameters"
        + (f" and a context of {manifest['context']:,} tokens" if manifest["context"] else ""),
    ]
    if manifest["source_file"] not in (None, manifest["source"]):
        facts.append(f"Quantized from: {_text(manifest['source_file'])}")
    if text := manifest["calibration_text"]:
        facts.append(
            f"Calibrated on: {'text that the model wrote' if text == SELF else _text(text)}"
        )
    if manifest["imatrix"]:
        facts.append(f"Importance matrix: {_text(manifest['imatrix'])}")
    return facts + [_runtime(name, **state) for name, state in manifest["runtimes"].items()]


def _file_table(manifest: dict[str, Any]) -> str:
    titles = ["Type", "Size", "Bits a weight"]
    titles += ["Mean KL", "Same top token", "Perplexity"] * bool(manifest["evaluation_text"])
    rows = []
    for output in manifest["outputs"]:
        rows.append(
            [
                _link(output, output["type"]),
                human_bytes(output["size"]),
                f"{output['bits_per_weight']:.2f}",
            ]
        )
        if q := output["quality"]:
            rows[-1] += [
                f"{q['kl']:.5f} ± {q['kl_error']:.5f}",
                f"{q['top1_agreement']:.1%}",
                f"{q['perplexity']:.3f} ± {q['perplexity_error']:.3f}",
            ]
    return _table(titles, rows)


def _quality(manifest: dict[str, Any]) -> list[str]:
    if not (q := manifest["outputs"][0]["quality"]):
        return []
    return [
        "KL divergence says how far a file's predictions are from the source model's, and lower is "
        f"better. The source's perplexity is {q['base_perplexity']:.3f}. "
        f"All were measured on {_text(manifest['evaluation_text'])}: {q['tokens']:,} tokens, "
        f"from the second halves of chunks of {q['context']}. ± is a standard error.",
        f"![Mean KL divergence against file size]({PLOT})",
    ]


def _runtime(name: str, runs: bool | None, note: str | None) -> str:
    answer = "not known" if runs is None else "yes" if runs else "no"
    return f"Runs in {name}: {answer}" + (f"; {_text(note)}" if note else "")


def _commands(manifest: dict[str, Any], for_ollama: str | None) -> list[str]:
    """With a repo, they fetch the file themselves; without, they are for the model's folder."""
    repo, output = manifest["repo"], usual_output(manifest["outputs"])
    file, runtimes = output["files"][0]["name"], manifest["runtimes"]
    ours, theirs = file, ["-m", file]
    if repo and _is_tag(output, manifest):
        ours = f"{repo}:{output['type']}"
        theirs = ["-hf", ours]
    elif repo:
        ours, theirs = f"{repo}/{file}", ["--hf-repo", repo, "--hf-file", file]
    own_options, their_options = _fit_options(fit_of(output, manifest))
    commands: dict[str, list[list[str]]] = {}
    if runtimes["llama.cpp"]["runs"] is not False:
        embeds = ["--embeddings"] * bool(manifest["embedder"])
        commands["llama.cpp"] = [["llama-server", *theirs, *their_options, *embeds]]
    if for_ollama:  # `ollama run hf.co/...` would pass over the Modelfile, and guess a template
        name = re.sub("[^a-z0-9.]+", "-", manifest["name"].lower())[:80].strip("-.") or "model"
        text = ["A cat sleeps."] * bool(manifest["embedder"])
        fetch = [["hf", "download", repo, for_ollama, "Modelfile", "--local-dir", name]]
        create = ["ollama", "create", name, "-f", f"{name}/Modelfile" if repo else "Modelfile"]
        commands["Ollama"] = [*fetch * bool(repo), create, ["ollama", "run", name, *text]]
    if runtimes["ggufsmith"]["runs"]:
        verb, *text = ["chat"] if manifest["has_chat_template"] else ["run", "Once upon a time"]
        verb, *text = ["embed", "A cat sleeps."] if manifest["embedder"] else [verb, *text]
        commands["ggufsmith"] = [["ggufsmith", verb, ours, *text, *own_options]]
    return [
        "\n".join([f"With {runtime}:", "", "```sh", *map(shlex.join, lines), "```"])
        for runtime, lines in commands.items()
    ]


def _fit_options(fit: dict[str, Any] | None) -> tuple[list[str], list[str]]:
    """Ours and llama.cpp's. Without them, both allow for the whole trained context."""
    if not fit:
        return [], []
    context, type = str(fit["context"]), fit["cache_type"]
    is_other = type != "f16"
    return (
        ["--context", context] + ["--cache-type", type] * is_other,
        ["-c", context] + ["-ctk", type, "-ctv", type] * is_other,
    )


def _is_tag(output: dict[str, Any], manifest: dict[str, Any]) -> bool:
    """Whether REPO:TYPE names this output, and no other."""
    type, names = output["type"], (o["files"][0]["name"].upper() for o in manifest["outputs"])
    return type in {mix.name for mix in MIXES} and sum(type in name for name in names) == 1
