import dataclasses
import os
import tempfile

# Before JAX starts. Subprocesses inherit all of it, and so share what has been compiled.
_cache = tempfile.TemporaryDirectory(prefix="fenerf-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/compiled"
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # The time goes into compiling, not running.
    JAX_NUM_CPU_DEVICES="4",
    XDG_CACHE_HOME=_cache.name,
    HF_HUB_OFFLINE="1",
    TPU_SKIP_MDS_QUERY="1",
)

import hypothesis
import pytest
import safetensors.numpy

from fenerf_jax import runtime
from fenerf_jax.config.schema import EvaluationConfig, ParserConfig, TrainConfig
from fenerf_jax.io.model_file import StoredNetwork, write_model, write_parser
from fenerf_jax.model import load
from fenerf_jax.nets import initializers
from fenerf_jax.nets.parser import get_parser_specs
from fenerf_jax.training import compilation
from tests import face_masks, support
from tests.sphere_model import make_sphere_model

runtime.configure()
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")

_SLOWEST_MODULES = ("test_multiprocess", "test_editing", "test_training", "test_golden")


def pytest_collection_modifyitems(items):
    """Runs the slowest modules first, so that the workers finish together."""
    ranks = {name: rank for rank, name in enumerate(_SLOWEST_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def _cache_compiled_steps():
    """Dozens of runs differ only in settings that do not affect the step."""
    compile_step, cache = compilation.compile_step, {}

    def compile_step_cached(task, stage, backend_config, mesh, state):
        config = task.config
        data = dataclasses.replace(config.data, path="")
        compute = dataclasses.replace(config.compute, memory_gb=0.0)
        relevant = dataclasses.replace(
            config, seed=0, train=TrainConfig(), data=data, compute=compute
        )
        if hasattr(relevant, "evaluation"):
            relevant = dataclasses.replace(relevant, evaluation=EvaluationConfig())
        if (key := (relevant, stage, mesh)) not in cache:
            cache[key] = compile_step(task, stage, backend_config, mesh, state)
        return cache[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilation, "compile_step", compile_step_cached)
        yield


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A tiny run through both stages. Tests that change it work on a copy."""
    directory = tmp_path_factory.mktemp("finished") / "run"
    assert support.run_training(directory) == 0
    return directory


@pytest.fixture
def stopped_run(finished_run, tmp_path):
    """A copy of that run, to resume with more steps or after damage."""
    return support.copy_run(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def sphere_model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sphere") / "model.safetensors"
    write_model(path, make_sphere_model())
    return path


@pytest.fixture(scope="session")
def sphere_model(sphere_model_file):
    return load(sphere_model_file)


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """Seeded weights under torchvision's names, so that no test needs a download."""
    path = tmp_path_factory.mktemp("vgg") / "vgg.safetensors"
    safetensors.numpy.save_file(support.make_vgg_weights(), path)
    return str(path)


@pytest.fixture(scope="session")
def resnet_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "resnet.safetensors"
    safetensors.numpy.save_file(support.make_resnet_weights(), path)
    return str(path)


@pytest.fixture
def parser_file(tmp_path, monkeypatch):
    """A parser that reads the class colors, whatever its weights."""
    monkeypatch.setattr(
        "fenerf_jax.parsing.parser._predict_logits", face_masks.predict_logits_by_color
    )
    config = ParserConfig(128, (4,), 4, 4)
    path = tmp_path / "parser.safetensors"
    write_parser(
        path, StoredNetwork(config, initializers.initialize_params(get_parser_specs(config), [0]))
    )
    return path
