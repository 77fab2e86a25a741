"""Custom losses, optimizers and drafters, using the examples of docs/extending.md."""

import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmtp
from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import Config, diff_configs
from jaxmtp.config.user_code import import_reference
from jaxmtp.errors import UserError
from jaxmtp.main import main
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.training import compilation
from jaxmtp.training.step import (
    compute_batch_gradients,
    count_targets,
    init_train_state,
    train_step,
    validation_step,
)
from jaxmtp.training.user_code_checks import check_user_code
from tests import reference
from tests.helpers import (
    ROOT,
    assert_close,
    assert_identical,
    make_random_model,
    make_run_config,
    make_run_flags,
    make_tiny_config,
)
from tests.test_docs import write_example_files
from tests.test_meshes import use_mesh
from tests.test_step import make_uneven_batch

EXAMPLES = ("feature_matching", "entropy_bonus", "mlp_drafter")
FEATURES = {
    "objective.name": "mtp",
    "objective.loss_fn": "feature_matching:compute_loss",
    "custom.weight": 0.5,
}
MLP = {"model.custom_drafter": "mlp_drafter:MlpDrafter", "custom.hidden_width": 8}


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Makes the current directory the only location of the examples. Returns their remover."""
    write_example_files(ROOT / "docs/extending.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def remove_examples():
        for name in EXAMPLES:
            sys.modules.pop(name, None)
            (tmp_path / f"{name}.py").write_text("raise SystemExit('It was imported.')")

    yield remove_examples
    remove_examples()


def compute_gradients(changes):
    config = make_run_config(changes | {"batch_size": 16})
    model = make_random_model(config.trained_model)
    compute = jax.jit(functools.partial(compute_batch_gradients, config))
    return model, compute(model.params, make_uneven_batch(), 0)


def test_custom_loss_with_accumulation_matches_reference(examples):
    model, (gradients, metrics) = compute_gradients(FEATURES | {"accumulate": 4})
    batch = make_uneven_batch()
    mask = jaxmtp.depth_mask(batch.loss_mask, 2, batch.segment_ids)

    def compute_loss(model):
        z = model(batch.inputs, batch.segment_ids)
        errors = ((z[1:] - jax.lax.stop_gradient(z[0])) ** 2).mean(-1)
        loss = reference.compute_loss(z, model.readout, batch.labels, mask, jaxmtp.Objective("mtp"))
        distances = errors.mean((1, 2), where=mask[1:])
        return loss + 0.5 * distances.mean(), distances

    (loss, distances), expected = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(model)
    assert_close(gradients, expected.params, 1e-4)
    assert_close((metrics["loss"], metrics["feature_distance"]), (loss, distances))


def compute_plain_mean(states, readout, labels, mask, objective):
    losses = reference.compute_cross_entropy(states[0] @ readout.T, labels)
    return (losses * mask[0]).sum() / mask[0].sum(), {}


def test_custom_loss_without_counts_or_metrics_is_not_multiplied_by_accumulate():
    changes = {"objective.loss_fn": f"{__name__}:compute_plain_mean", "accumulate": 4}
    _, (gradients, metrics) = compute_gradients(changes)
    assert jnp.isfinite(optax.tree.norm(gradients))  # One micro-batch has no targets.
    assert metrics["loss"] == pytest.approx(float(metrics["ntp_loss"]), 1e-5)


def compute_teacher_entropy(chunk, vocabulary):
    log_probs = vocabulary.log_softmax(chunk.logits)
    return -vocabulary.sum(jnp.exp(log_probs) * log_probs)


@pytest.mark.parametrize("name", ["ntp", "soft_mtp", "kl_mtp"])
@pytest.mark.parametrize("tensor", [1, 2])
def test_z_loss_and_custom_term_add_only_their_own_gradients(name, tensor):
    rng = np.random.default_rng(0)
    states, readout = (jnp.float32(rng.normal(size=shape)) for shape in ((3, 2, 9, 8), (20, 8)))
    labels = rng.integers(20, size=(2, 9))
    mask = jaxmtp.depth_mask(rng.random((2, 9)) < 0.8, 2)
    term_weights = np.array([0.3, 0.2, 0.1])

    def compute_actual(states, readout):
        objective = jaxmtp.Objective(name, weight=0.6, z_loss=0.05)
        terms = {"entropy": (term_weights, compute_teacher_entropy)}
        return jaxmtp.mtp_loss(states, readout, labels, mask, objective, terms=terms)[0]

    def compute_expected(states, readout):
        logits = states @ readout.T
        z = (jax.nn.logsumexp(logits, -1) ** 2).mean((1, 2), where=mask)
        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
        loss = reference.compute_loss(states, readout, labels, mask, jaxmtp.Objective(name, 0.6))
        loss += 0.05 * (z[0] + (name != "ntp") * 0.3 * z[1:].sum())
        return loss + term_weights @ entropy.mean((1, 2), where=mask)

    expected = jax.jit(jax.value_and_grad(compute_expected, (0, 1)))(states, readout)
    with use_mesh(tensor=tensor):
        actual = jax.jit(jax.value_and_grad(compute_actual, (0, 1)))(
            *jax.device_get((states, readout))
        )
    assert_close(actual, expected, 1e-4)


def return_vector(states, *_):
    return states.mean((1, 2, 3)), {}


def return_no_metrics(states, *_):
    return states.mean()


def return_matrix_metric(states, *_):
    return states.mean(), {"grid": states[0, 0]}


def return_reserved_metric(states, *_):
    return states.mean(), {"step": 1.0}


def create_stateless_optimizer(schedule):
    return optax.scale(-0.1)


def create_noisy_optimizer(schedule):
    return optax.noisy_sgd(schedule, key=0)


def return_wrong_term(*arguments):
    return jaxmtp.mtp_loss(*arguments, terms={"bad": (1.0, lambda chunk, _: chunk.logits)})


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("objective.loss_fn", "feature_matching.py", "must be MODULE:NAME"),
        ("objective.loss_fn", "absent:f", "absent:f cannot be imported.*No module named 'absent'"),
        ("objective.loss_fn", "feature_matching:f", "cannot be imported.*no attribute 'f'"),
        ("objective.loss_fn", "math:pi", "not callable"),
        ("objective.loss_fn", FEATURES["objective.loss_fn"], r"no custom.weight.*py, line 13"),
        ("objective.loss_fn", f"{__name__}:return_vector", r"float scalar, not float32\[3\]"),
        ("objective.loss_fn", f"{__name__}:return_no_metrics", r"must return \(loss, metrics\)"),
        ("objective.loss_fn", f"{__name__}:return_matrix_metric", "metric grid has shape"),
        ("objective.loss_fn", f"{__name__}:return_reserved_metric", "'step'.*training logs"),
        ("objective.loss_fn", f"{__name__}:return_wrong_term", "term bad has shape"),
        ("optimizer.optimizer_fn", "builtins:repr", "must return an optax"),
        ("optimizer.optimizer_fn", f"{__name__}:create_stateless_optimizer", "contain an array"),
        ("optimizer.optimizer_fn", f"{__name__}:create_noisy_optimizer", "no PRNG key"),
        ("model.custom_drafter", "builtins:dict", "subclass of jaxmtp.Drafter"),
        ("model.custom_drafter", MLP["model.custom_drafter"], "no custom.hidden_width"),
    ],
)
def test_invalid_user_code_is_refused_by_name(field, value, message, examples):
    with pytest.raises(UserError, match=message) as error:
        check_user_code(make_run_config({field: value}))
    assert field in str(error.value)


def test_custom_settings_parse_compare_and_hash():
    flags = {"custom.rate": "0.5", "custom.on": "false", "custom.sizes": "[1, 2]", "custom.k": "a"}
    config = resolve_config(Config(), flags)
    assert config.custom == {"rate": 0.5, "on": False, "sizes": (1, 2), "k": "a"}
    assert hash(resolve_config(config)) == hash(config)
    assert len(diff_configs(config, Config())) == 4
    config_dict = jaxmtp.default_config()
    config_dict.custom.rate = 2
    config_dict.objective.loss_fn = compute_plain_mean
    config = resolve_config(config_dict)
    assert (config.custom.rate, config.objective.loss_fn) == (2, f"{__name__}:compute_plain_mean")
    for function in (lambda: None, optax.inject_hyperparams(optax.lion)):
        config_dict.optimizer.optimizer_fn = function
        with pytest.raises(UserError, match="top level"):
            resolve_config(config_dict)


def return_false_metrics(states, *_):
    return states.mean(), {"ntp_loss": -1.0, "depth_loss": -jnp.ones(1)}


def test_validation_ignores_custom_values_of_standard_metrics():
    loss_fn = f"{__name__}:return_false_metrics"
    config = make_run_config({"objective.name": "ntp", "objective.loss_fn": loss_fn})
    batch = make_uneven_batch(8)
    params = make_random_model(config.trained_model).params
    validate = jax.jit(functools.partial(validation_step, config))
    assert validate(params, batch, count_targets(config, batch), 0)["ntp_loss"] > 1


def test_custom_optimizer_gets_the_schedule():
    config = make_run_config({"optimizer.optimizer_fn": "optax:sgd", "optimizer.clip_norm": 0})
    params = make_random_model(config.trained_model).params
    batch = make_uneven_batch(8)

    @jax.jit
    def run(params):
        state, _ = train_step(config, init_train_state(config, params), batch, 0)
        gradients, _ = compute_batch_gradients(config, params, batch, 0)
        rate = compute_learning_rate(config, 0)
        return state.params, optax.tree.add_scale(params, -rate, gradients)

    assert_close(*run(params), 1e-6)


def test_factored_optimizer_state_is_replicated():
    config = make_run_config({"optimizer.optimizer_fn": "optax:adafactor", "model.width": 128})
    with use_mesh(fsdp=8):
        state = compilation.get_state_shapes(config).optimizer[0]
    assert state.v_row["embedding"].sharding.is_fully_replicated
    assert not state.v["blocks"]["gate"]["kernel"].sharding.is_fully_replicated


def make_mlp_model():
    config = make_run_config(MLP | {"model.vocab_size": 4, "model.context_length": 64})
    return make_random_model(config.trained_model, seed=1)


@pytest.mark.parametrize("draft", ["2", "2,3"])
def test_custom_drafter_decodes_as_its_training_pass_predicts(draft, examples):
    model = make_mlp_model()
    result = jaxmtp.generate(model, [[1, 2, 3]], 48, draft=draft)
    sequence = np.array([1, 2, 3, *result.tokens[0]])
    predictions = np.asarray((model(sequence[None])[:, 0] @ model.readout.T).argmax(-1))
    assert predictions[0, 2:-1].tolist() == result.tokens[0]
    anchor = 3
    for count in result.accepted[0][:-1]:
        drafts = predictions[[1, 2], [anchor, anchor + 1]]
        chain_count = (drafts == sequence[anchor + 1 :][:2]).cumprod().sum()
        assert count == chain_count if draft == "2" else count >= min(chain_count, 1)
        anchor += count + 1
    assert sum(result.accepted[0]) > 0


def test_redefined_drafter_replaces_cached_programs(examples):
    import_reference(MLP["model.custom_drafter"], "model.custom_drafter")
    module = sys.modules["mlp_drafter"]
    assert set(make_mlp_model().params["custom_drafter"]) == {"up", "down"}

    class Redefined(module.MlpDrafter):
        def init_params(self, key):
            return {"other": jnp.zeros(3)}

    module.MlpDrafter = Redefined
    assert set(make_mlp_model().params["custom_drafter"]) == {"other"}


def test_interrupted_first_save_can_be_repeated(tmp_path, monkeypatch):
    model = make_random_model(make_tiny_config())
    with monkeypatch.context() as patch:
        patch.setattr("jaxmtp.loading.saved._write_model_files", None)
        with pytest.raises(TypeError):
            jaxmtp.save(model, tmp_path)
    assert_identical(jaxmtp.load(jaxmtp.save(model, tmp_path)).params, model.params)


def test_saved_custom_drafter_is_imported_only_on_request(examples, tmp_path):
    model = make_mlp_model()
    jaxmtp.save(model, tmp_path / "saved")
    loaded = jaxmtp.load(tmp_path / "saved", drafter=MLP["model.custom_drafter"])
    assert_identical(loaded.params, model.params)
    assert loaded.config.custom == {"hidden_width": 8}
    examples()
    trunk = jaxmtp.load(tmp_path / "saved")
    assert_identical(
        trunk.params | {"custom_drafter": loaded.params["custom_drafter"]}, model.params
    )


def test_save_round_trips_and_replaces_only_its_own_output(model_with_tokenizer, tmp_path):
    parallel = make_random_model(make_tiny_config(heads={"kind": "parallel"}))
    out = tmp_path / "saved"
    for model in (model_with_tokenizer, parallel):
        jaxmtp.save(model, out, overwrite=True)
        for load in (jaxmtp.load, jaxmtp.load_for_decoding):
            loaded = load(out, "float32")
            assert_identical(loaded.params, model.params)
            assert (loaded.config, bool(loaded.tokenizer)) == (model.config, bool(model.tokenizer))
    assert [path.name for path in (out / "weights").iterdir()] == ["2"]
    with pytest.raises(UserError, match="overwrite=True"):
        jaxmtp.save(parallel, out)
    with pytest.raises(UserError, match="not empty"):
        jaxmtp.save(parallel, tmp_path, overwrite=True)
    with pytest.raises(UserError, match="differs in names or shapes"):
        jaxmtp.save(parallel.replace(params={}), tmp_path / "other")


@pytest.mark.slow
def test_run_with_user_code_resumes_reports_and_loads_without_it(
    examples, corpus, tmp_path, capsys
):
    changes = FEATURES | MLP | {"optimizer.optimizer_fn": "optax:lion", "data.train": corpus}
    changes |= {"validate_every": 6}
    result = jaxmtp.train(make_run_config(changes), "runs/a")
    assert len(result.metrics[-1]["feature_distance"]) == 2
    (tmp_path / "runs/a/checkpoints/6").rename(tmp_path / "removed")
    resumed = jaxmtp.train(make_run_config(changes), "runs/a")
    assert_identical(resumed.model.params, result.model.params)
    with pytest.raises(UserError, match=r"custom\.weight: stored 0\.5, requested 1"):
        jaxmtp.train(make_run_config(changes | {"custom.weight": 1}), "runs/a")

    continued = changes | {"init_from": "runs/a", "steps": 1, "custom.weight": 1}
    first = jaxmtp.train(make_run_config(continued), "runs/b").validation[0]
    assert first["feature_distance"] == pytest.approx(result.validation[-1]["feature_distance"])
    with pytest.raises(UserError, match="differ in name or shape from init_from's"):
        jaxmtp.train(make_run_config(continued | {"custom.hidden_width": 4}), "runs/c")
    loaded = jaxmtp.load("runs/a", drafter=MLP["model.custom_drafter"])
    assert_identical(loaded.params, result.model.params)

    examples()
    (table,) = jaxmtp.report("runs", "report.html")["tables"]
    assert "feature_distance at depth 2" in json.dumps(table)
    assert main(["generate", "--model=runs/a", "--prompt=the", "--max_tokens=4"]) == 0
    assert main(["export", "--model=runs/a", "--out=exported"]) == 0
    assert main([*make_run_flags(changes | {"objective.loss_fn": "absent:f"})]) == 1
    assert "Traceback" not in capsys.readouterr().err
