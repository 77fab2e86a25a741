"""The README.md of an exported model."""

import jax

from jaxmtp.config.schema import ExportFormat
from jaxmtp.language_model import Model

FILE = "README.md"
# Every released version's cards contain both.
_MARKERS = (b"\ntags: [jaxmtp", b", exported by jaxmtp.")

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [jaxmtp{tags}]
---

A language model of {parameters:,} parameters, {heads}, exported by jaxmtp.
If it was trained from another model, that model's license still applies.

{usage}"""

_TRUNK_USAGE = """\
```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(MODEL_DIRECTORY)
```
"""

_TRANSFORMERS_USAGE = """\
This layout is for transformers. For vLLM or llama.cpp, export with `--format=vllm`, which keeps the
heads apart from the trunk. To draft in transformers:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(MODEL_DIRECTORY)
heads = {{rf"model\\.layers\\.{{n}}\\..*" for n in range({first}, {stop})}}
model._keys_to_ignore_on_load_unexpected = heads
{dense_heads}tokenizer = AutoTokenizer.from_pretrained(MODEL_DIRECTORY)
inputs = tokenizer("Once upon a time", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=64, use_mtp=True)
```
"""

# transformers builds the heads from the loaded trunk's config, with layer indices from 0.
_DENSE_HEADS = "model.config.mlp_only_layers = {indices}  # The heads have no experts.\n"

_VLLM_USAGE = """\
The trunk is a plain model, and the heads are in `draft/`. This layout was tested in vLLM 0.32.0 on
a CPU, but not on a GPU. vLLM's Model Runner V1, which CPUs use, runs the first module at every
depth, which changes the acceptance rate but not the text.
To draft in transformers, export with `--format=transformers`.

```sh
vllm serve MODEL_DIRECTORY --speculative-config \\
  '{{"method": "mtp", "model": "MODEL_DIRECTORY/draft", "num_speculative_tokens": {depth}}}'
```
"""


def format_model_card(model: Model, format: ExportFormat) -> str:
    depth = model.config.mtp.depth
    layers = model.config.layers
    usage = _TRUNK_USAGE if not depth else _VLLM_USAGE if format == "vllm" else _TRANSFORMERS_USAGE
    dense_heads = _DENSE_HEADS.format(indices=list(range(depth))) * bool(model.config.experts.count)
    return _CARD.format(
        tags=", multi-token-prediction" if depth else "",
        parameters=sum(weight.size for weight in jax.tree.leaves(model)),
        heads=f"with {depth} multi-token prediction modules" if depth else "without MTP heads",
        usage=usage.format(first=layers, stop=layers + depth, depth=depth, dense_heads=dense_heads),
    )


def is_model_card(content: bytes) -> bool:
    """Returns whether `format_model_card` wrote this README."""
    return all(marker in content for marker in _MARKERS)
