"""Renders a Jinja chat template, and traces which message produced each part of the output.

The trace comes from calls that are inserted into the template's loops, so it holds whatever
tokens delimit a turn, and however a turn's text depends on later turns.
"""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from jaxmtp.errors import UserError

_TRACER = "jaxmtp_tracer"


class Span(NamedTuple):
    """A range of characters, with the index of the message that the template was writing."""

    start: int
    stop: int
    message_index: int | None


class Rendering(NamedTuple):
    text: str
    message_spans: list[Span]  # In order and disjoint. Text outside every message has none.
    generation_spans: list[Span]  # The `{% generation %}` blocks.

    def get_message_text(self, index: int) -> str:
        spans = (span for span in self.message_spans if span.message_index == index)
        return "".join(self.text[span.start : span.stop] for span in spans)


class ChatTemplate:
    def __init__(self, source: str):
        self.source = source
        environment = _create_environment()
        try:
            tree = environment.parse(source)
            self.variable_names = {node.name for node in tree.find_all(nodes.Name)}
            self.has_generation_tags = _TRACER in self.variable_names
            traced = _LoopInstrumenter().visit(tree).set_environment(environment)
            self._template = environment.from_string(traced)
        except jinja2.TemplateError as error:
            raise UserError(f"The chat template cannot be parsed: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], variables: dict[str, Any]) -> Rendering:
        tracer = _Tracer()
        indexed = [{**m, "role": _IndexedRole.create(m["role"], i)} for i, m in enumerate(messages)]
        context = variables | {"messages": indexed, _TRACER: tracer}
        chunks = []
        try:
            for chunk in self._template.generate(context):
                chunks.append(chunk)
                tracer.position += len(chunk)
        except Exception as error:  # A template is a program, so it can raise anything.
            raise UserError(f"The chat template rejects these messages: {error}") from error
        return tracer.finish("".join(chunks))


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


class _IndexedRole(str):
    """Identifies a message even in a template that filters, reorders or copies the messages."""

    message_index: int

    @classmethod
    def create(cls, role: str, message_index: int) -> "_IndexedRole":
        indexed = cls(role)
        indexed.message_index = message_index
        return indexed


class _Tracer:
    """An iteration belongs to the first message that it binds. A nested iteration overrides it."""

    def __init__(self) -> None:
        self.position = 0
        self._loop_message_indices: list[int | None] = []
        self._transitions: list[tuple[int, int | None]] = [(0, None)]
        self._generations: list[tuple[int, str, int | None]] = []

    def enter_loop(self) -> None:
        self._loop_message_indices.append(None)

    def start_iteration(self, *values: Any) -> None:
        self._loop_message_indices[-1] = None
        self.bind_values(*values)

    def bind_values(self, *values: Any) -> None:
        for value in values:
            role = value.get("role") if isinstance(value, dict) else value
            if self._loop_message_indices[-1] is None and isinstance(role, _IndexedRole):
                self._loop_message_indices[-1] = role.message_index
        self._record_transition()

    def exit_loop(self) -> None:
        self._loop_message_indices.pop()
        self._record_transition()

    def record_generation(self, caller: Callable[[], str]) -> str:
        body = caller()
        self._generations.append((self.position, body, self._transitions[-1][1]))
        return body

    def finish(self, text: str) -> Rendering:
        message_spans: list[Span] = []
        for (start, index), (stop, _) in itertools.pairwise(
            [*self._transitions, (len(text), None)]
        ):
            if index is None or start == stop:
                continue
            if message_spans and message_spans[-1][1:] == (start, index):
                start = message_spans.pop().start
            message_spans.append(Span(start, stop, index))
        generation_spans = []
        stop = 0
        for position, body, index in self._generations:
            # A macro's output is buffered, so `position` is only a lower bound inside one.
            if (start := text.find(body, max(position, stop))) >= 0:
                stop = start + len(body)
                generation_spans.append(Span(start, stop, index))
        return Rendering(text, message_spans, generation_spans)

    def _record_transition(self) -> None:
        message_index = next(
            (index for index in reversed(self._loop_message_indices) if index is not None), None
        )
        if message_index != self._transitions[-1][1]:
            self._transitions.append((self.position, message_index))


def _call_tracer(method: str, target: nodes.Node | None = None) -> nodes.Filter:
    """A filter, because the sandbox checks every ordinary call, which doubles the render time."""
    names = [target] if isinstance(target, nodes.Name) else []
    names += target.find_all(nodes.Name) if target else []
    values = [nodes.Name(name.name, "load") for name in names]
    return nodes.Filter(nodes.Name(_TRACER, "load"), f"{_TRACER}_{method}", values, [], None, None)


class _LoopInstrumenter(jinja2.visitor.NodeTransformer):
    def __init__(self) -> None:
        self._loop_depth = 0

    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        # These buffer their output, so the tracer's position does not advance inside them.
        if isinstance(node, nodes.Macro | nodes.CallBlock | nodes.AssignBlock | nodes.FilterBlock):
            return node
        if isinstance(node, nodes.Assign) and self._loop_depth:
            return [node, nodes.ExprStmt(_call_tracer("bind_values", node.target))]
        if not isinstance(node, nodes.For):
            return self.generic_visit(node)
        self._loop_depth += 1
        self.generic_visit(node)
        self._loop_depth -= 1
        node.body.insert(0, nodes.ExprStmt(_call_tracer("start_iteration", node.target)))
        enter, exit_ = (nodes.ExprStmt(_call_tracer(m)) for m in ("enter_loop", "exit_loop"))
        return [enter, node, exit_]


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        method = nodes.Getattr(nodes.Name(_TRACER, "load"), "record_generation", "load")
        call = nodes.Call(method, [], [], None, None)
        return nodes.CallBlock(call, [], [], body).set_lineno(line_number)


def _create_environment() -> jinja2.Environment:
    """The dialect that transformers defines for chat templates."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    for method in ("enter_loop", "start_iteration", "bind_values", "exit_loop"):
        environment.filters[f"{_TRACER}_{method}"] = getattr(_Tracer, method)
    environment.globals["raise_exception"] = _raise_template_error
    return environment


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
