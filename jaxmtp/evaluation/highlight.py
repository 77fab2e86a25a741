"""Generated text as HTML, with each accepted draft colored by the depth that proposed it."""

from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup

from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.decoding.detokenization import decode_tokens
from jaxmtp.decoding.generation import generate
from jaxmtp.decoding.prompts import Prompt, encode_prompts
from jaxmtp.language_model import Model

type TextSpan = tuple[str, int]  # Text and its depth, which is 0 for the trunk's own token.

_PAGE = Markup('<pre style="white-space:pre-wrap"><b>{prompt}</b>{text}</pre><p>{key}</p>')
_DRAFT_SPAN = Markup('<span style="color:#000;background:hsl({hue} 80% 82%)">{text}</span>')
_GOLDEN_ANGLE = 137.5  # Separates the hues for any number of depths.


def highlight_drafts(model: Model, prompt: Prompt, max_tokens: int = 64, **options: Any) -> Markup:
    """Generates text, and returns it as HTML for `IPython.display.HTML`, colored by draft depth.

    Args:
      model: From `load` or `train`.
      prompt: One prompt, as for `generate`.
      max_tokens: The maximum number of new tokens.
      **options: Passed to `generate`. `draft` defaults to a chain of the model's depth.
    """
    tokenizer = model.require_tokenizer()
    (ids,) = encode_prompts(model, [prompt], max_tokens)
    options.setdefault("draft", model.config.draft_depth)
    result = generate(model, [ids], max_tokens, **options)
    spans = get_spans_by_depth(tokenizer, ids, result.tokens[0], result.accepted[0])
    return render_html("".join(decode_tokens(tokenizer, ids)), spans)


def get_spans_by_depth(
    tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int], accepted: Sequence[int]
) -> list[TextSpan]:
    depths = [0, *(depth for count in accepted for depth in (*range(1, count + 1), 0))]
    texts = decode_tokens(tokenizer, tokens, prompt)
    return [(text, depth) for text, depth in zip(texts, depths, strict=True) if text]


def render_html(prompt: str, spans: Iterable[TextSpan]) -> Markup:
    def colorize(text: str, depth: int) -> str:
        return _DRAFT_SPAN.format(hue=depth * _GOLDEN_ANGLE % 360, text=text) if depth else text

    spans = list(spans)
    max_depth = max((depth for _, depth in spans), default=0)
    legend = ["Accepted drafts:", *(colorize(f"depth {k}", k) for k in range(1, max_depth + 1))]
    return _PAGE.format(
        prompt=prompt,
        text=Markup().join(colorize(*span) for span in spans),
        key=Markup(" ").join(legend) if max_depth else "No draft was accepted.",
    )
