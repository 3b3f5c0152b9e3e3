"""A model card from a manifest. Whatever came from the source stays text in it."""

import html
import re
import shlex
from typing import Any
from urllib.parse import quote

import yaml

from ggufsmith.calibrate import SELF
from ggufsmith.checkpoint.general import size_label
from ggufsmith.errors import printable
from ggufsmith.quantities import human_bytes

PLOT = "quality.svg"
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


def card(manifest: dict[str, Any], has_modelfile: bool) -> str:
    sections = [
        f"---\n{yaml.safe_dump(_front_matter(manifest), sort_keys=False)}---",
        f"# {_text(manifest['name'])} in GGUF",
        "\n".join(f"- {fact}" for fact in _facts(manifest)),
        "## Files",
        _file_table(manifest),
        *_quality(manifest),
        "## Running",
        "\n".join(_runtime(name, **state) for name, state in manifest["runtimes"].items()),
        _commands(manifest, has_modelfile),
        "`manifest.json` has each file's size and SHA-256.",
    ]
    return "\n\n".join(sections) + "\n"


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
    is_from_hub = manifest["source_is_repo"] and stated["license"] == manifest["license"]
    if licence and not (is_from_hub or _HUB_LICENCES.fullmatch(licence)):
        fields |= {"license": "other", "license_name": fields.get("license_name", licence)}
    if "license_name" in fields:
        fields["license_name"] = re.sub("[_+]", "-", fields["license_name"])
    if manifest["source_is_repo"]:
        fields |= {"base_model": manifest["source"], "base_model_relation": "quantized"}
    if languages := [code for code in manifest["languages"] if re.fullmatch("[a-z]{2,3}", code)]:
        fields["language"] = languages
    return fields | {"pipeline_tag": "text-generation", "tags": ["gguf", "ggufsmith"]}


def _facts(manifest: dict[str, Any]) -> list[str]:
    source = _text(manifest["source"])
    if manifest["source_is_repo"]:
        link = f"https://huggingface.co/{quote(manifest['source'])}"
        source = f"[{source}]({link}), at revision {_text(manifest['revision'])}"
    if manifest["adapter_base"]:
        source += f", merged into {_text(manifest['adapter_base'])}"
    licence = manifest["license_name"] or manifest["license"] or "the source states none"
    facts = [
        f"Source: {source}",
        f"Licence: {_text(licence)}",
        f"Architecture: {_text(manifest['architecture'])}, with "
        f"{size_label(manifest['parameters'])} parameters and a context of {manifest['context']}",
    ]
    if text := manifest["calibration_text"]:
        facts.append(
            f"Calibrated on: {'text that the model wrote' if text == SELF else _text(text)}"
        )
    if manifest["imatrix"]:
        facts.append(f"Importance matrix: {_text(manifest['imatrix'])}")
    return facts


def _file_table(manifest: dict[str, Any]) -> str:
    titles = ["File", "Size", "Bits a weight"]
    titles += ["Mean KL", "Same top token", "Perplexity"] * bool(manifest["evaluation_text"])
    rows = [titles, ["---"] * len(titles)]
    for output in manifest["outputs"]:
        name, count = output["files"][0]["name"], len(output["files"])
        link = f"[{_text(name)}]({quote(name)})" + f" and {count - 1} more" * (count > 1)
        rows.append([link, human_bytes(output["size"]), f"{output['bits_per_weight']:.2f}"])
        if q := output["quality"]:
            rows[-1] += [
                f"{q['kl']:.5f} ± {q['kl_error']:.5f}",
                f"{q['top1_agreement']:.1%}",
                f"{q['perplexity']:.3f} ± {q['perplexity_error']:.3f}",
            ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _quality(manifest: dict[str, Any]) -> list[str]:
    if not (q := manifest["outputs"][0]["quality"]):
        return []
    return [
        f"KL divergence is from the source model, whose perplexity is {q['base_perplexity']:.3f}. "
        f"Both were measured on {_text(manifest['evaluation_text'])}: {q['tokens']:,} tokens, "
        f"from the second halves of chunks of {q['context']}. ± is a standard error.",
        f"![Mean KL divergence against file size]({PLOT})",
    ]


def _runtime(name: str, runs: bool, note: str | None) -> str:
    return f"- {name}: {'yes' if runs else 'no'}" + (f"; {_text(note)}" if note else "")


def _commands(manifest: dict[str, Any], has_modelfile: bool) -> str:
    outputs = manifest["outputs"]
    file = shlex.quote(outputs[(len(outputs) - 1) // 2]["files"][0]["name"])
    commands = [f'ggufsmith run {file} "Once upon a time"']
    commands += [f"llama-server -m {file}"] * bool(manifest["runtimes"]["llama.cpp"]["runs"])
    commands += ["ollama create my-model -f Modelfile"] * has_modelfile
    return "\n".join(["```sh", *commands, "```"])
