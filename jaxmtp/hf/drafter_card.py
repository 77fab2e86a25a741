"""The README.md of an exported block drafter."""

import shlex

import jax

from jaxmtp.hf import drafter_servers
from jaxmtp.hf.drafter_config import has_dflash_layout
from jaxmtp.language_model import Model
from jaxmtp.model.parameters import DRAFTER
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.utils import files, hub

# It has the markers that `model_card.is_model_card` requires.
_HEADER = """\
---
{base_model}tags: [jaxmtp, speculative-decoding, {method}]
---

A {kind} drafter of {parameters:,} parameters for {target}, exported by jaxmtp.
It drafts up to {depth} tokens per round, and uses that target's hidden states, embedding and
readout. The target's license may apply to it.

This layout has been run only in llama.cpp. The other commands derive from the servers' source code.
`DRAFTER_DIRECTORY` is this directory.
"""

_EXPORT_TARGET = """\
First export the target:

```sh
jaxmtp export --model={source} --trunk_only --out=TARGET_DIRECTORY
```
"""

_VLLM_COMMAND = """\
vllm serve {target} --speculative-config \\
  '{{"method": "{method}", "model": "DRAFTER_DIRECTORY", "num_speculative_tokens": {depth}}}'"""

_COMMANDS = {
    drafter_servers.LLAMA_CPP: """\
{download}python convert_hf_to_gguf.py {target_directory} --outfile target.gguf
python convert_hf_to_gguf.py DRAFTER_DIRECTORY --target-model-dir {target_directory} \\
  --outfile drafter.gguf
llama-server -m target.gguf -md drafter.gguf --spec-type draft-{method} \\
  --spec-draft-n-max {depth}""",
    drafter_servers.VLLM: _VLLM_COMMAND,
    drafter_servers.SGLANG: """\
python -m sglang.launch_server --model-path {target} --speculative-algorithm {algorithm} \\
  --speculative-draft-model-path DRAFTER_DIRECTORY --speculative-num-draft-tokens {window}""",
    drafter_servers.VLLM_TPU: _VLLM_COMMAND,
}


def format_drafter_card(model: Model) -> str:
    config = model.config
    kind = "DFlash" if has_dflash_layout(config.drafter) else "DSpark"
    name = find_target_name(model)
    is_on_hub = hub.is_hub_name(name)
    needs_export = not name or RunMetadata.exists(files.resolve_path(name))
    target = "TARGET_DIRECTORY" if needs_export else shlex.quote(name)
    fields = {
        "method": kind.lower(),
        "algorithm": kind.upper(),
        "depth": config.draft_depth,
        "window": config.draft_depth + 1,  # SGLang counts the anchor.
        "target_directory": "TARGET_DIRECTORY" if is_on_hub else target,
        "download": f"hf download {name} --local-dir TARGET_DIRECTORY\n" * is_on_hub,
    }
    sections = [
        _HEADER.format(
            base_model=f"base_model: {name}\n" * is_on_hub,
            kind=kind,
            parameters=sum(weight.size for weight in jax.tree.leaves(model.params[DRAFTER])),
            target=f"`{name}`" if name else "an unnamed target",
            **fields,
        )
    ]
    if needs_export:
        sections.append(_EXPORT_TARGET.format(source=shlex.quote(name or "MODEL")))
    reasons = {drafter_servers.VLLM_TPU: "it has no DSpark model"} if kind == "DSpark" else {}
    reasons |= drafter_servers.get_server_incompatibilities(config)
    for server, command in _COMMANDS.items():
        usage = f"```sh\n{command.format(target=target, **fields)}\n```"
        usage = f"Not supported: {reasons[server]}." if server in reasons else usage
        sections.append(f"## {server}\n\n{usage}\n")
    return "\n".join(sections)


def find_target_name(model: Model) -> str:
    """A drafter's run freezes the trunk, so its target is that of its `init_from`."""
    names = [model.hub_name or model.source]
    while names[-1] and RunMetadata.exists(directory := files.resolve_path(names[-1])):
        config = RunMetadata.read(directory).config
        if not config.model.drafter.layers or config.init_from in ("", *names):
            break
        names.append(config.init_from)
    return names[-1]
