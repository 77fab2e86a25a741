import dataclasses
import subprocess
import sys

import pytest

import jaxmtp
from jaxmtp.config.parsing import list_presets, resolve_config
from jaxmtp.config.schema import Config, flatten_config
from jaxmtp.parallel import sharding
from jaxmtp.planning import costs, planner
from jaxmtp.platforms import hardware
from jaxmtp.training import compilation
from tests.helpers import ROOT, make_run_config


@pytest.mark.parametrize(
    ("preset", "trunk_param_count", "total_param_count"),
    [
        ("soft_mtp_167m", 167_154_176, 178_368_512),
        ("soft_mtp_332m", 332_126_976, 356_911_104),
        ("soft_mtp_689m", 689_293_440, 745_049_088),
        ("soft_mtp_1b", 1_173_861_888, 1_272_975_360),
    ],
)
def test_plan_run_parameter_counts_match_paper(preset, trunk_param_count, total_param_count):
    plan = planner.plan_run(resolve_config(preset), hardware.parse_device_spec("h100"))
    assert (plan.trunk_parameters, plan.parameters) == (trunk_param_count, total_param_count)
    assert plan.fits


def test_flops_per_token_matches_paper():
    assert costs.count_flops_per_token(resolve_config("soft_mtp_1b")) == pytest.approx(
        10.28e9, 5e-4
    )


def test_plan_run_uses_fewer_microbatches_with_more_memory():
    config = resolve_config("soft_mtp_1b")
    microbatch_counts = [
        planner.plan_run(config, hardware.parse_device_spec(device_spec)).accumulate
        for device_spec in ("h100", "h200", "h200-8")
    ]
    assert microbatch_counts[0] > microbatch_counts[1] > microbatch_counts[2]


@pytest.mark.slow
def test_compile_step_selects_accumulation_from_compiled_peak_memory():
    import jax

    config = make_run_config({"batch_size": 64, "seq_len": 64})
    devices = hardware.get_attached_devices()
    with jax.set_mesh(sharding.make_mesh(config.mesh)):
        full_batch_bytes = compilation.get_peak_bytes(
            compilation.compile_step(config, devices, 1)[1]
        )
        low_memory_devices = hardware.Devices(
            dataclasses.replace(devices.chip, memory=full_batch_bytes - 1), devices.count
        )
        assert compilation.compile_step(config, low_memory_devices, 1)[0].accumulate == 2
        with pytest.raises(jaxmtp.UserError, match="accumulate=1"):
            compilation.compile_step(
                dataclasses.replace(config, accumulate=1), low_memory_devices, 1
            )


@pytest.mark.parametrize("preset", list_presets())
def test_preset_loads_and_documents_its_command(preset):
    path = ROOT / "configs" / f"{preset}.py"
    assert resolve_config(preset) == resolve_config(path)
    assert f"jaxmtp --config={preset}" in path.read_text()


@pytest.mark.parametrize(
    ("field_name", "flag_value", "expected"),
    [
        ("steps", "1e3", 1000),
        ("model.tied_readout", "true", True),
        ("model.tied_readout", "False", False),
        ("optimizer.learning_rate", "1", 1.0),
        ("freeze", "trunk, head_1", ("trunk", "head_1")),
        ("freeze", "('trunk',)", ("trunk",)),
        ("freeze", "", ()),
        ("data.train", "2024", ("2024",)),
        ("data.train", "[ab]*.txt", ("[ab]*.txt",)),
        ("data.text_field", "007", "007"),
        ("objective.residual", "0.5", 0.5),
        ("objective.residual", "0,0.5,1", (0, 0.5, 1)),
        ("objective.weight_schedule", "(0,1),(1,0.3)", ((0, 1), (1, 0.3))),
    ],
)
def test_resolve_config_parses_flag_as_field_type(field_name, flag_value, expected):
    assert (
        flatten_config(dataclasses.asdict(resolve_config(Config(), {field_name: flag_value})))[
            field_name
        ]
        == expected
    )


def test_resolve_config_does_not_split_existing_path_at_comma(tmp_path):
    (path := tmp_path / "one, two.txt").touch()
    assert resolve_config(Config(), {"data.train": str(path)}).data.train == (str(path),)


@pytest.mark.parametrize(
    ("field_name", "flag_value", "message"),
    [
        ("model.widht", "8", "model.widht.*model.width"),
        ("learning_rate", "1", "optimizer.learning_rate"),
        ("objective", "mtp", "objective.name"),
        ("steps", "many", "steps"),
        ("steps", "1.5", "steps"),
        ("steps", "0", "steps"),
        ("model.width", "100", "model.width.*model.head_dim"),
        ("model.kv_heads", "3", "model.kv_heads"),
        ("model.mtp.depth", "0", "model.mtp.depth"),
        ("seq_len", "3", "seq_len"),
        ("accumulate", "7", "batch_size.*accumulate"),
        ("objective.name", "soft", "objective.name.*soft_mtp"),
        ("objective.depth_weights", "1,2", "objective.depth_weights"),
        ("objective.divergence", "tv", "objective.divergence"),
        ("optimizer.learning_rate", "nan", "optimizer.learning_rate"),
    ],
)
def test_resolve_config_error_names_invalid_field(field_name, flag_value, message):
    with pytest.raises(jaxmtp.UserError, match=message):
        resolve_config(Config(), {field_name: flag_value})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.model.depth = 2", "model.depth"),
        ("config.modle.width = 2", "line 4.*modle"),
        ("config.steps = = 2", "SyntaxError.*line 4"),
        ("config = None", "ConfigDict"),
    ],
)
def test_resolve_config_reports_error_in_config_file(tmp_path, line, message):
    path = tmp_path / "mine.py"
    path.write_text(
        "import jaxmtp\ndef get_config():\n config = jaxmtp.default_config()\n"
        f" {line}\n return config"
    )
    with pytest.raises(jaxmtp.UserError, match=message):
        resolve_config(path)


def test_main_does_not_import_jax_for_help_or_config_errors():
    script = (
        "import sys; from jaxmtp.main import main;"
        "assert main(['--config=soft_mtp_167m', '--config.stepz=1']) == 1;"
        "assert 'jax' not in sys.modules; main(['--help'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "plan" in result.stdout
