"""Tests the launchers with fake executables that record calls. Remote commands run locally."""

import contextlib
import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from jaxmtp.config.schema import MeshConfig
from jaxmtp.main import main
from launch import gke, supervisor, tpu
from launch.job import REPOSITORY_ROOT
from launch.mesh import propose_mesh_flags
from launch.slices import Slice
from launch.workers import Workers

SPECIAL_CHARACTERS_FLAG = '--config.sample_prompt=it\'s  "a" $HOME $(touch x) `id` \\ * ; & é\nline'
TRAINER_ARGS_WITHOUT_MESH = [
    "--config=configs/soft_mtp_1b.py",
    "--workdir=gs://b/run",
    "--config.data.train=gs://b/t",
]
TRAINER_ARGS = [*TRAINER_ARGS_WITHOUT_MESH, "--config.mesh.fsdp=-1"]
TPU_RUN_ARGS = ["run", "--zone=z", "--device=v5e-16", "--spot", "--", *TRAINER_ARGS]
GKE_ARGS = ["--name=run", "--image=image", "--tpu=v6e", "--topology=8x8"]
SLURM_SCRIPT = str(REPOSITORY_ROOT / "launch/slurm.sh")

RECORD_CALL_SCRIPT = r"""#!/bin/bash
printf '%s\0' "${0##*/}" "$@" END >>"$CLOUD/calls"
"""
# A slice is a directory with a state file and two worker homes. Tests inject behavior via `hook`.
FAKE_GCLOUD_SCRIPT = r"""
fail() { echo "$1" >&2; exit 1; }
source "$CLOUD/hook"
[[ $1 == alpha ]] && shift
if [[ $1 == storage ]]; then
  grep -x "${3//\*/[^/]*}" "$CLOUD/objects" || fail "One or more URLs matched no objects."
  exit
fi
slice=$CLOUD/slices/$5
[[ $4 == scp ]] && slice=$CLOUD/slices/${6%:}
[[ $4 == create || -d $slice ]] || fail NOT_FOUND
case $4 in
  create) mkdir -p "$slice"/{0,1}; echo '"ACTIVE"' >"$slice/state" ;;
  describe) echo "{\"state\": {\"state\": $(<"$slice/state")}}" ;;
  delete) mv "$slice" "$CLOUD/deleted/" ;;
  scp) for worker in 0 1; do cp "$5" "$slice/$worker"; done ;;
  ssh)
    [[ $(<"$slice/state") == '"ACTIVE"' ]] || fail "No route to host"
    for worker in 0 1; do
      cd "$slice/$worker"
      HOSTNAME=w-$worker SLICE=$slice bash -c "${7#--command=}" || exit
    done ;;
esac
"""
FAKE_PYTHON3_SCRIPT = 'mkdir -p .venv/bin && ln -sf "$CLOUD/bin/trainer" .venv/bin/python'
IS_FIRST_CALL = 'mkdir "$CLOUD/once-$HOSTNAME" 2>/dev/null'
RUN_UNTIL_STOPPED_SCRIPT = """
trap 'echo saved; exit 75' TERM
touch "$CLOUD/training-$HOSTNAME"
until [[ -e $CLOUD/finish ]]; do sleep 0.05; done
"""


class FakeCloud:
    def __init__(self, directory):
        self.directory = directory
        for name in ("bin", "slices", "deleted"):
            (directory / name).mkdir()
        for name in ("calls", "hook"):
            (directory / name).touch()
        self.set_bucket_objects("tokens.json")
        self.write_executable("gcloud", FAKE_GCLOUD_SCRIPT)
        self.write_executable("python3", FAKE_PYTHON3_SCRIPT)
        self.write_executable("trainer", 'echo "step on $HOSTNAME"')
        self.write_executable("kubectl", 'cat >"$CLOUD/manifest"')
        self.write_executable(
            "sbatch", 'while [[ $1 == -* ]]; do shift; done; SLURM_JOB_ID=7 bash "$@"'
        )
        self.write_executable("srun", 'while [[ $1 == -* ]]; do shift; done; "$@"')
        self.write_executable("scontrol", "")

    def write_executable(self, name, body):
        (self.directory / "bin" / name).write_text(RECORD_CALL_SCRIPT + body)
        (self.directory / "bin" / name).chmod(0o755)

    def set_hook(self, script):
        (self.directory / "hook").write_text(script)

    def set_bucket_objects(self, *names):
        (self.directory / "objects").write_text("".join(f"gs://b/t/{name}\n" for name in names))

    def get_calls(self, *arguments):
        records = (self.directory / "calls").read_text().split("\0END\0")[:-1]
        return [
            call
            for call in (record.split("\0") for record in records)
            if set(arguments) <= set(call)
        ]

    def list_slices(self):
        return os.listdir(self.directory / "slices")


@pytest.fixture(autouse=True)
def cloud(tmp_path, monkeypatch):
    """Autouse, so that no test can call the real gcloud."""
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHON", "trainer")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.01)
    monkeypatch.chdir(REPOSITORY_ROOT)
    yield FakeCloud(tmp_path)
    (tmp_path / "finish").touch()


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("Timed out waiting for the condition.")


@contextlib.contextmanager
def start_launcher(cloud):
    cloud.write_executable("trainer", RUN_UNTIL_STOPPED_SCRIPT)
    code = (
        "import runpy, signal, launch.supervisor as s; s.POLL_SECONDS = 0.05;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "runpy.run_module('launch.tpu', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, *TPU_RUN_ARGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as launcher:
        try:
            wait_until(lambda: len(list(cloud.directory.glob("training-*"))) == 2)
            yield launcher
        finally:
            launcher.kill()


def test_tpu_launcher_installs_forwards_arguments_and_deletes_only_its_slice(cloud, capsys):
    (cloud.directory / "slices/jaxmtp-another").mkdir()
    assert tpu.main([*TPU_RUN_ARGS, SPECIAL_CHARACTERS_FLAG]) == 0
    assert (
        cloud.get_calls("python")
        == [["python", "-u", "-m", "jaxmtp.main", *TRAINER_ARGS, SPECIAL_CHARACTERS_FLAG]] * 2
    )
    assert len(cloud.get_calls("python3", ".[gcs]", "jax[tpu]")) == 2
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0] step on w-0", "[1] step on w-1"]
    assert cloud.list_slices() == ["jaxmtp-another"]
    assert list(cloud.directory.glob("deleted/*/1/jaxmtp/configs/soft_mtp_1b.py"))


def test_tpu_launcher_truncates_long_logs_and_reports_skipped_bytes(cloud, capsys):
    cloud.write_executable("trainer", "seq 30000 >numbers; cat numbers")
    assert tpu.main(TPU_RUN_ARGS) == 0
    output = capsys.readouterr().out
    assert output.count("] 30000\n") == 2
    assert "bytes omitted" in output


def test_tpu_launcher_resumes_on_new_slice_after_preemption(cloud):
    preempt_script = """echo '"SUSPENDED", "stateInitiator": "SERVICE"' >"$SLICE/state"; exit 1"""
    cloud.write_executable(
        "trainer", f"if [[ $HOSTNAME == w-1 ]] && {IS_FIRST_CALL}; then {preempt_script}; fi"
    )
    assert tpu.main(TPU_RUN_ARGS) == 0
    assert len({call[5] for call in cloud.get_calls("create")}) == 2
    assert not cloud.list_slices()


@pytest.mark.parametrize("exit_command", ["exit 75", "kill -KILL $PPID"], ids=["saved", "rebooted"])
def test_tpu_launcher_restarts_stopped_trainers_on_same_slice(cloud, exit_command):
    cloud.write_executable("trainer", f"if {IS_FIRST_CALL}; then {exit_command}; fi")
    assert tpu.main(TPU_RUN_ARGS) == 0
    assert (len(cloud.get_calls("create")), len(cloud.get_calls("python"))) == (1, 4)


def test_tpu_launcher_runs_job_once_despite_dropped_connections(cloud):
    cloud.set_hook("""
    if [[ $* == *"sh start"* ]] && mkdir "$CLOUD/a"; then "$0" "$@"; exit 255; fi
    if [[ $* == *"sh report"* ]] && mkdir "$CLOUD/b"; then exit 255; fi
    """)
    assert tpu.main(TPU_RUN_ARGS) == 0
    assert len(cloud.get_calls("python")) == 2


@pytest.mark.parametrize(
    ("executable", "body", "message"),
    [
        ("trainer", "exit 3", "statuses: 3"),
        (
            "trainer",
            f"[[ $HOSTNAME == w-0 ]] && exit 3\n{RUN_UNTIL_STOPPED_SCRIPT}",
            "statuses: 3, running",
        ),
        ("python3", "echo no wheel; exit 1", "no wheel"),
    ],
    ids=["all", "one-with-hung-worker", "install"],
)
def test_tpu_launcher_deletes_slice_after_failure(
    cloud, capsys, monkeypatch, executable, body, message
):
    monkeypatch.setattr(supervisor, "MAX_POLL_ATTEMPTS", 3)
    cloud.write_executable(executable, body)
    assert tpu.main(TPU_RUN_ARGS) == 1
    assert message in capsys.readouterr().err
    assert (len(cloud.get_calls("create")), cloud.list_slices()) == (1, [])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"state": "FAILED", "failedData": {"error": {"message": "No quota."}}}, "No quota."),
        ({"state": "SUSPENDING", "stateInitiator": "USER"}, "has been deleted"),
    ],
)
def test_tpu_launcher_does_not_retry_failed_or_canceled_request(cloud, capsys, state, message):
    cloud.set_hook(f"if [[ $4 == describe ]]; then echo '{json.dumps({'state': state})}'; exit; fi")
    assert tpu.main(TPU_RUN_ARGS) == 1
    assert message in capsys.readouterr().err
    assert (len(cloud.get_calls("create")), cloud.list_slices()) == (1, [])


def test_tpu_launcher_reports_failed_slice_deletion(cloud, capsys):
    cloud.set_hook('[[ $1 == alpha || $4 == delete ]] && fail "PERMISSION_DENIED"')
    assert tpu.main(TPU_RUN_ARGS) == 1
    [name] = cloud.list_slices()
    messages = capsys.readouterr().err
    assert "cannot delete itself" in messages
    assert f"BILLING. Run: python -m launch.tpu delete {name} --zone=z" in messages


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_tpu_launcher_checkpoints_and_deletes_slice_on_signal(cloud, stop_signal):
    with start_launcher(cloud) as launcher:
        os.killpg(launcher.pid, stop_signal)
        assert launcher.communicate()[0].count("saved") == 2
    assert (launcher.returncode, cloud.list_slices()) == (130, [])


def test_tpu_logs_and_delete_work_after_launcher_is_killed(cloud, capsys):
    with start_launcher(cloud) as launcher:
        os.killpg(launcher.pid, signal.SIGKILL)
    (cloud.directory / "finish").touch()
    [name] = cloud.list_slices()
    assert tpu.main(["logs", name, "--zone=z"]) == 0
    assert "statuses: 0." in capsys.readouterr().err
    assert tpu.main(["delete", "mistyped", "--zone=z"]) == 1
    assert tpu.main(["delete", name, "--zone=z", "--dry-run"]) == 0
    assert cloud.list_slices() == [name]
    assert tpu.main(["delete", name, "--zone=z"]) == 0
    assert not cloud.list_slices()


def test_watchdog_deletes_slice_after_30_consecutive_idle_minutes(cloud):
    (cloud.directory / "slices/idle").mkdir()
    script = Workers(Slice("idle", "z", None)).write_watchdog_script(cloud.directory)
    fake_clock_script = (
        "sleep() { echo $((++minute)) >$CLOUD/minute; }; pgrep() { ((minute == 20)); }"
    )
    subprocess.run(["bash", "-c", f'{fake_clock_script}; source "$0"; wait', script], check=True)
    assert (cloud.directory / "minute").read_text() == "50\n"
    assert not cloud.list_slices()


def make_shard_manifest_paths(shard_count, *indices):
    return [f"shard-{index:05}-of-{shard_count:05}/tokens.json" for index in indices]


@pytest.mark.parametrize(
    ("objects", "flags", "message"),
    [
        (["train/tokens/zarr.json"], [], "jaxmtp prepare --input=gs://b/t --tokenizer="),
        (make_shard_manifest_paths(3, 0, 2), [], "--out=gs://b/t --holdout=0.001 --shard=1/3"),
        (
            make_shard_manifest_paths(1, 0) + make_shard_manifest_paths(2, 0, 1),
            [],
            "mixes sets of 1 and 2",
        ),
        (["tokens.json"], ["--config.data.train=gs://b/t,gs://b/u"], "gs://b/u in data.train"),
        ([], ["--config.data.train=hf://datasets/a/b"], "--input=hf://datasets/a/b"),
        ([], ["--workdir=runs/a"], "--workdir must be"),
        ([], ["--config=/elsewhere/a.py"], "Put it in configs/"),
        ([], ["--config.init_from=docs"], "cannot read docs"),
        ([], ["--config.init_from=runs/absent"], "cannot read runs/absent"),
        ([], ["--config.data.validation=web=v.jsonl"], "v.jsonl in data.validation"),
        ([], ["--config.init_from=a/b", "--config.data.own_tokens=9"], "needs text"),
        ([], ["--config.resume_from=runs/a/checkpoints/4"], "cannot read runs/a"),
        ([], ["--config.objective.loss_fn=tests.helpers:f"], "Put its file in configs/"),
        ([], ["--config.wandb_project=a"], "only the gcs extra"),
        ([], ["--config.stepz=1"], "Did you mean steps"),
    ],
)
def test_launchers_create_no_resources_for_invalid_job(cloud, capsys, objects, flags, message):
    cloud.set_bucket_objects(*objects)
    assert tpu.main([*TPU_RUN_ARGS, *flags]) == 1
    assert message in capsys.readouterr().err
    assert gke.main([*GKE_ARGS, "--", *TRAINER_ARGS, *flags]) == 1
    assert not cloud.get_calls("create")


def test_tpu_launcher_reports_bucket_access_error(cloud, capsys):
    cloud.set_hook('fail "Please log in."')
    assert tpu.main(TPU_RUN_ARGS) == 1
    assert "Please log in." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("v4-32", "--accelerator-type=v4-32 --runtime-version=tpu-ubuntu2204-base"),
        ("v5e-16", "--accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite"),
        ("v5p-128", "--accelerator-type=v5p-128 --runtime-version=v2-alpha-tpuv5"),
        ("v6e-256", "--accelerator-type=v6e-256 --runtime-version=v2-alpha-tpuv6e"),
    ],
)
def test_tpu_launcher_dry_run_prints_commands_without_running_them(cloud, capsys, device, flags):
    assert (
        tpu.main(["run", "--dry-run", "--zone=z", f"--device={device}", "--", *TRAINER_ARGS]) == 0
    )
    create, *_, delete = capsys.readouterr().out.splitlines()
    assert f" {flags} " in create
    assert "--spot" not in create
    assert "queued-resources delete" in delete
    assert not cloud.get_calls()


def test_gke_launcher_creates_same_jobset_as_dry_run(cloud, capsys):
    cloud.set_bucket_objects(*make_shard_manifest_paths(2, 0, 1))
    arguments = [*GKE_ARGS, "--slices=2", "--", *TRAINER_ARGS, "--config.sample_prompt=$(HOME)"]
    assert gke.main(["--dry-run", *arguments]) == 0
    assert not cloud.get_calls()
    jobset = json.loads(capsys.readouterr().out)
    assert gke.main(arguments) == 0
    assert json.loads((cloud.directory / "manifest").read_text()) == jobset
    [replicated_job] = jobset["spec"]["replicatedJobs"]
    job = replicated_job["template"]["spec"]
    [trainer] = job["template"]["spec"]["containers"]
    assert (replicated_job["replicas"], job["parallelism"], job["completions"]) == (2, 16, 16)
    assert trainer["resources"]["limits"] == {"google.com/tpu": 4}
    assert trainer["args"] == [*TRAINER_ARGS, "--config.sample_prompt=$$(HOME)"]


@pytest.mark.parametrize("flag", ["--topology=4x4x4", "--topology=3x3", "--name=A", "--slices=0"])
def test_gke_launcher_rejects_invalid_flags(cloud, flag):
    assert gke.main([*GKE_ARGS, flag, "--", *TRAINER_ARGS]) == 1
    assert not cloud.get_calls()


@pytest.mark.parametrize(("status", "requeue_count"), [(0, 0), (1, 0), (75, 1)])
def test_slurm_launcher_requeues_only_after_checkpoint(cloud, status, requeue_count):
    cloud.write_executable("trainer", f"exit {status}")
    command = [SLURM_SCRIPT, "--nodes=2", "--gpus-per-node=h100:4", "--", SPECIAL_CHARACTERS_FLAG]
    assert subprocess.run(command).returncode == status
    assert cloud.get_calls("sbatch", "--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=h100:4")
    assert cloud.get_calls("trainer")[-1] == [
        "trainer",
        "-u",
        "-m",
        "jaxmtp.main",
        SPECIAL_CHARACTERS_FLAG,
    ]
    assert cloud.get_calls("scontrol") == [["scontrol", "requeue", "7"]] * requeue_count


def test_slurm_launcher_dry_run_prints_runnable_command(cloud):
    printed_command = subprocess.check_output(
        [SLURM_SCRIPT, "--dry-run", "--gpus-per-node=8", "--", SPECIAL_CHARACTERS_FLAG]
    )
    assert not cloud.get_calls()
    subprocess.run(["bash", "-c", printed_command], check=True)
    assert cloud.get_calls("trainer")[-1][-1] == SPECIAL_CHARACTERS_FLAG
    assert subprocess.run([SLURM_SCRIPT, "--", *TRAINER_ARGS], capture_output=True).returncode == 2


def get_planned_mesh(capsys, device, *flags):
    assert main(["plan", TRAINER_ARGS[0], f"--device={device}", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["mesh"]


def parse_mesh_flags(arguments):
    pairs = (
        argument.removeprefix("--config.mesh.").split("=")
        for argument in arguments
        if "--config.mesh." in argument
    )
    return dataclasses.asdict(MeshConfig(**{axis: int(size) for axis, size in pairs}))


def get_jobset_arguments(manifest):
    job = json.loads(manifest)["spec"]["replicatedJobs"][0]["template"]["spec"]
    return job["template"]["spec"]["containers"][0]["args"]


def test_tpu_launcher_appends_proposed_mesh(cloud, capsys):
    override = "--config.batch_size=8"  # Too small for data parallelism alone.
    expected = get_planned_mesh(capsys, "v6e-16", override)
    trainer = [*TRAINER_ARGS_WITHOUT_MESH, override]
    assert tpu.main(["run", "--zone=z", "--device=v6e-16", "--", *trainer]) == 0
    first_call, second_call = cloud.get_calls("python")
    assert first_call == second_call
    assert parse_mesh_flags(first_call) == expected
    assert " ".join(first_call[4 + len(trainer) :]) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "device", "device_count", "slice_count"),
    [
        ([], "v6e-64", 64, 1),
        (["--slices=2", "--topology=4x4"], "2xv6e-16", 32, 2),
        (["--slices=4", "--tpu=v5p", "--topology=2x2x2"], "4xv5p-16", 32, 4),
    ],
)
def test_gke_launcher_plans_for_all_slices(cloud, capsys, flags, device, device_count, slice_count):
    assert gke.main([*GKE_ARGS, *flags, "--dry-run", "--", *TRAINER_ARGS_WITHOUT_MESH]) == 0
    manifest, messages = capsys.readouterr()
    sizes = parse_mesh_flags(get_jobset_arguments(manifest))
    assert MeshConfig(**sizes).resolve_sizes(device_count, slice_count) == sizes
    assert sizes == get_planned_mesh(capsys, device)
    assert f"--device={device}" in messages
    assert not cloud.get_calls()


def test_propose_mesh_flags_keeps_mesh_of_config_file(tmp_path):
    config_file = tmp_path / "config.py"
    config_file.write_text(
        "import jaxmtp\n"
        "def get_config():\n"
        "    config = jaxmtp.default_config()\n"
        "    config.mesh.tensor = 2\n"
        "    return config\n"
    )
    assert propose_mesh_flags([f"--config={config_file}"], "v6e-64", dry_run=False) == []


def test_propose_mesh_flags_dry_run_skips_remote_init_from(monkeypatch, capsys):
    monkeypatch.setattr(
        "jaxmtp.utils.hub.fetch_model_files", lambda *_: pytest.fail("init_from was fetched.")
    )
    trainer = [*TRAINER_ARGS_WITHOUT_MESH, "--config.init_from=gs://b/model"]
    assert propose_mesh_flags(trainer, "v6e-64", dry_run=True) == []
    assert "does not read init_from=gs://b/model" in capsys.readouterr().err


def test_propose_mesh_flags_warns_when_memory_is_insufficient(capsys):
    assert propose_mesh_flags(["--config=mtp_d_moe"], "v5e-1", dry_run=False)
    assert "no mesh fits" in capsys.readouterr().err


def test_gke_launcher_rejects_indivisible_batch(cloud, capsys):
    assert (
        gke.main([*GKE_ARGS, "--slices=3", "--topology=4x4", "--", *TRAINER_ARGS_WITHOUT_MESH]) == 1
    )
    assert "batch_size=256 is not divisible" in capsys.readouterr().err
    assert not cloud.get_calls("create")


def test_tpu_launcher_rejects_gpu_name(cloud, capsys):
    assert tpu.main(["run", "--zone=z", "--device=h100-8", "--", *TRAINER_ARGS]) == 1
    assert "--device must be TPU-COUNT, such as v6e-64" in capsys.readouterr().err
    assert not cloud.get_calls()


def test_slurm_launcher_plans_on_cpu_for_all_nodes(cloud, capsys, monkeypatch, tmp_path):
    expected = get_planned_mesh(capsys, "2xa100-40gb-4")
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("JAX_PLATFORMS", "unavailable")  # Planning must override this.
    command = [
        SLURM_SCRIPT,
        "--dry-run",
        "--device=a100-40gb",
        "--nodes=2",
        "--gpus-per-node=a100:4",
    ]
    output = subprocess.check_output(
        [*command, "--", "--config=soft_mtp_1b"], text=True, cwd=tmp_path
    )
    assert parse_mesh_flags(shlex.split(output)) == expected
    assert "--device" not in output
    assert not cloud.get_calls()


@pytest.mark.parametrize("flags", [[], ["--nodes=2-4"]])
def test_slurm_launcher_requires_node_count_with_device(cloud, flags):
    command = [SLURM_SCRIPT, "--device=h100", "--gpus-per-node=8", *flags, "--", *TRAINER_ARGS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, cloud.get_calls()) == (2, [])
    assert "--nodes=N" in result.stderr


def test_slurm_launcher_submits_nothing_when_planning_fails(cloud):
    cloud.write_executable("trainer", "exit 1")
    command = [SLURM_SCRIPT, "--device=h100", "--nodes=2", "--gpus-per-node=8", "--", *TRAINER_ARGS]
    assert subprocess.run(command).returncode == 1
    assert not cloud.get_calls("sbatch")


@pytest.mark.parametrize(
    ("node_chips", "flags", "expected"),
    [
        ("", [], (2, 4)),
        ("4 4", [], (2, 4)),
        ("8", [], (1, 8)),
        ("", ["--chips-per-host=8"], (1, 8)),
    ],
)
def test_gke_launcher_reads_chips_per_host_from_2x4_node_pool(cloud, node_chips, flags, expected):
    cloud.set_bucket_objects(*make_shard_manifest_paths(2, 0, 1))
    script = f'if [ "$1" = get ]; then echo {node_chips}; else cat >"$CLOUD/manifest"; fi'
    cloud.write_executable("kubectl", script)
    assert gke.main([*GKE_ARGS, "--topology=2x4", *flags, "--", *TRAINER_ARGS]) == 0
    (replicated_job,) = json.loads((cloud.directory / "manifest").read_text())["spec"][
        "replicatedJobs"
    ]
    job = replicated_job["template"]["spec"]
    (trainer,) = job["template"]["spec"]["containers"]
    assert (job["parallelism"], trainer["resources"]["limits"]["google.com/tpu"]) == expected
