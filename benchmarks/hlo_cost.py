"""Estimates the time of each kernel in optimized GPU HLO, without a device.

    jaxmtp plan --config=soft_mtp_1b --device=h100 --compile --hlo=step.hlo
    python -m benchmarks.hlo_cost step.hlo --tokens=524288

A kernel's time is the maximum of its compute time and its memory time at the H100 rates below, plus
the launch overhead. The estimate ignores the L2 cache, arithmetic in elementwise kernels, and tile
quantization. Collectives are listed separately, since they can overlap the kernels.
"""

import argparse
import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tables import format_markdown_table

MATMUL_FLOPS = {8: 1200e12, 16: 680e12, 32: 340e12}  # By the operands' bit width.
ATTENTION_FLOPS = 330e12
MEMORY_BANDWIDTH = 2.7e12
LINK_BANDWIDTH = 360e9
LAUNCH_SECONDS = 2e-6
_COLLECTIVE_PATTERN = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all)(-start)?")
_VIEW_OPCODES = ("bitcast", "convert")  # A slice of either reads only that part of its operand.


@dataclasses.dataclass(frozen=True)
class Instruction:
    shape: str
    opcode: str
    operands: list[str]
    text: str

    @property
    def arrays(self) -> list[tuple[int, list[int]]]:
        """The bit width and dimensions of each array in the result."""
        matches = re.findall(r"\b(?:pred|b?[fsu](\d+)\w*)\[([\d,]*)\]", self.shape)
        return [
            (int(bits or 8), list(map(int, re.findall(r"\d+", dims)))) for bits, dims in matches
        ]

    @property
    def dimensions(self) -> list[int]:
        return self.arrays[0][1]

    @property
    def byte_count(self) -> float:
        return sum(bits / 8 * math.prod(dims) for bits, dims in self.arrays)

    def find_attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.text)
        return match[1] if match else ""


type Computation = dict[str, Instruction]


@dataclasses.dataclass(frozen=True)
class KernelCost:
    category: str
    label: str
    seconds: float
    launch_count: int


def parse_module(text: str) -> dict[str, Computation]:
    """Returns the computations by name, each with its root last. "ENTRY" aliases the entry."""
    module: dict[str, Computation] = {}
    pattern = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)", re.M)
    for header in re.finditer(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
        module[header[2]] = {
            name: Instruction(shape, opcode, re.findall(r"%([\w.-]+)", arguments), attributes)
            for name, shape, opcode, arguments, attributes in pattern.findall(header[3])
        }
        if header[1]:
            module["ENTRY"] = module[header[2]]
    return module


def estimate_kernel_costs(
    module: dict[str, Computation], name: str = "ENTRY", trip_count: int = 1
) -> Iterator[KernelCost]:
    scope = module[name]
    for instruction_name, instruction in scope.items():
        callee = instruction.find_attribute(
            r"(?:body=|calls=|to_apply=|branch_computations=\{.*?)%([\w.-]+)"
        )
        shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", instruction.shape)[:60]
        label = re.sub(r"[._]\d+", "", instruction_name)
        if instruction.opcode in ("while", "call", "conditional", "async-start"):
            loop_trip_count = int(
                instruction.find_attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1
            )
            yield from estimate_kernel_costs(module, callee, trip_count * loop_trip_count)
        elif collective := _COLLECTIVE_PATTERN.fullmatch(instruction.opcode):
            operand_bytes = sum(scope[operand].byte_count for operand in instruction.operands)
            result_bytes = instruction.byte_count - bool(collective[2]) * operand_bytes
            transferred_bytes = max(operand_bytes, result_bytes) * (
                2 if collective[1] == "all-reduce" else 1
            )
            seconds = trip_count * transferred_bytes / LINK_BANDWIDTH
            yield KernelCost("collective", collective[1], seconds, trip_count)
        elif instruction.opcode in ("fusion", "custom-call", "copy"):
            if "AllocateBuffer" in instruction.text:
                continue
            inputs = [scope[operand] for operand in instruction.operands]
            if instruction.opcode == "fusion":
                byte_count = count_fusion_bytes(module[callee])
            else:
                byte_count = sum(item.byte_count for item in (instruction, *inputs))
            category, compute_seconds = _estimate_compute_seconds(instruction, inputs)
            seconds = max(compute_seconds, byte_count / MEMORY_BANDWIDTH) + LAUNCH_SECONDS
            yield KernelCost(category, f"{label} {shape}", trip_count * seconds, trip_count)


def count_fusion_bytes(body: Computation) -> float:
    """Returns a fusion's memory traffic. Slices and in-place updates count only their elements."""
    users = collections.defaultdict(list)
    for name, instruction in body.items():
        for operand in set(instruction.operands):
            users[operand].append(name)

    def count_elements_read(name: str) -> float:
        element_count = math.prod(body[name].dimensions)
        total = 0.0
        for user in users[name]:
            opcode = body[user].opcode
            is_first_operand = body[user].operands[0] == name
            if opcode in _VIEW_OPCODES and users[user]:
                total += count_elements_read(user)
            elif is_first_operand and opcode in ("slice", "dynamic-slice", "gather"):
                total += math.prod(body[user].dimensions)
            elif not (is_first_operand and opcode in ("dynamic-update-slice", "scatter")):
                return element_count
        return min(element_count, total)

    def count_bytes_written(root: Instruction) -> float:
        if root.opcode in ("tuple", "bitcast"):
            return sum(count_bytes_written(body[operand]) for operand in root.operands)
        index = {"dynamic-update-slice": 1, "scatter": -1}.get(root.opcode)
        return (root if index is None else body[root.operands[index]]).byte_count

    parameters = (name for name in body if body[name].opcode == "parameter")
    bytes_read = sum(count_elements_read(name) * body[name].arrays[0][0] / 8 for name in parameters)
    return bytes_read + count_bytes_written(next(reversed(body.values())))


def _estimate_compute_seconds(
    instruction: Instruction, inputs: list[Instruction]
) -> tuple[str, float]:
    target = instruction.find_attribute(r'custom_call_target="([^"]*)"')
    if target.startswith("__cublas"):
        axes = re.findall(
            r"\d+", instruction.find_attribute(r'"lhs_contracting_dimensions":\[([^]]*)')
        )
        contracting_size = math.prod(inputs[0].dimensions[int(axis)] for axis in axes)
        flops = 2 * contracting_size * math.prod(instruction.dimensions)
        return "matmul", flops / MATMUL_FLOPS[inputs[0].arrays[0][0]]
    if target.startswith("__cudnn$fmha"):
        matmul_count = 5 if "Backward" in target else 2
        flops = 2 * matmul_count * math.prod(inputs[0].dimensions) * inputs[1].dimensions[1]
        # Causal attention computes half of each score matrix.
        is_causal = "CAUSAL" in instruction.find_attribute(r'"mask_type": ?"(\w+)"')
        return "attention", flops / (1 + is_causal) / ATTENTION_FLOPS
    if target.startswith("mosaic_gpu"):
        return "pallas", _estimate_pallas_matmul_seconds(instruction, inputs)
    return "memory", 0.0


def _estimate_pallas_matmul_seconds(instruction: Instruction, inputs: list[Instruction]) -> float:
    """Returns seconds for a dense or grouped matmul, or 0 for data-dependent packed attention."""
    matrices = [item.arrays[0] for item in inputs if item.arrays[0][0] <= 16]
    if not matrices or len(matrices[0][1]) != 2:
        return 0
    bits, (row_count, contracting_size) = matrices[0]
    matmul_count = 2 if "project_swiglu" in instruction.text else 1
    return (
        2
        * matmul_count
        * row_count
        * contracting_size
        * instruction.dimensions[-1]
        / MATMUL_FLOPS[bits]
    )


def format_report(costs: list[KernelCost], token_count: int | None, max_rows: int) -> str:
    seconds_by_category: collections.Counter[str] = collections.Counter()
    seconds: collections.Counter[tuple[str, str]] = collections.Counter()
    launch_counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for cost in costs:
        seconds_by_category[cost.category] += cost.seconds
        seconds[cost.category, cost.label] += cost.seconds
        launch_counts[cost.category, cost.label] += cost.launch_count
    total = seconds_by_category.total() - seconds_by_category["collective"]
    breakdown = ", ".join(
        f"{name} {value * 1e3:,.1f}" for name, value in seconds_by_category.most_common()
    )
    summary = f"Estimated {total * 1e3:,.1f} ms in kernels ({breakdown})"
    if token_count:
        summary += f": {token_count / total:,.0f} tokens/s"
    rows = [
        {
            "ms": f"{value * 1e3:,.1f}",
            "Launches": f"{launch_counts[key]:,}",
            "Kernel": ": ".join(key),
        }
        for key, value in seconds.most_common(max_rows)
    ]
    return f"{summary}\n\n{format_markdown_table(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.hlo_cost",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("hlo_file", type=Path)
    parser.add_argument("--tokens", type=int, help="tokens per step, to print the throughput")
    parser.add_argument("--top", type=int, default=25, help="the number of kernels to list")
    flags = parser.parse_args()
    costs = list(estimate_kernel_costs(parse_module(flags.hlo_file.read_text())))
    if not costs:
        parser.error(f"{flags.hlo_file} has no kernels. Write it with jaxmtp plan --compile --hlo.")
    print(format_report(costs, flags.tokens, flags.top))


if __name__ == "__main__":
    main()
