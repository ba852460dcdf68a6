"""One environment per framework, because they cannot share one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.allow_parallel = True
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = os.environ.get("CI") == "true"

# Packages are installed uncompiled; without a cache each subprocess would compile them again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # sessions run side by side
CLI_AND_DASHBOARDS = ("tests/extras/test_cli.py", "tests/extras/dashboards")
# A folder runs whole under one backend and version. Any other gets the tests that can tell them
# apart, unless WHOLE is set.
AGAIN = () if os.environ.get("WHOLE") else ("-m", "contract or varies")
ONLY_VARYING = AGAIN and ("-m", "varies")  # for Keras 2, whose contract the estimator session runs
QUICK = ("-m", "not exhaustive")
NEWEST = {
    "torch": (
        *("torch", "torchdata", "schedulefree", "lightning", "transformers", "accelerate"),
        *("jax", "orbax-checkpoint", "flax", "keras"),
        *("peft", "trl", "pyarrow<25"),  # datasets cannot map with pyarrow 27
    ),
    "tensorflow": ("tensorflow-cpu", "keras", "numpy<2.6"),  # on NumPy 2.6 its import fails
    "mindspore": ("mindspore", "numpy<2"),
}


def install(session, *names):
    files = [part for name in names for part in ("-r", f"requirements/{name}.txt")]
    if {"chainer", "oldest", "oldest-chainer"}.intersection(names):
        files += ["--build-constraint", "requirements/build.txt"]
    if {"torch", "lightning", "oldest"}.intersection(names):
        # Unlike uv, pip finds a CPU build where its settings name one. That saves several GB.
        session.install("pip")
        alone = ["--no-compile", "--no-deps", "-r", "requirements/torch.txt"]
        session.run_install("python", "-m", "pip", "install", *alone)
    session.install("-e", ".", *files)


def pytest(session, *folders, **env):
    session.run("pytest", "-q", *folders, *session.posargs, env={**ONE_THREAD, **env})


@nox.session
def lint(session):
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session):
    session.install("-r", "requirements/docs.txt")
    session.run("mkdocs", "build")


@nox.session(default=False)
def quick(session):
    install(session, "test")
    pytest(session, *QUICK, ROUNDS="50")


@nox.session
def core(session):
    install(session, "test", "extras", "cli", "dashboards", "remote", "recipes")
    pytest(session)
    pytest(session, "tests/extras")


@nox.session
def torch(session):
    """PyTorch, JAX, and the trainers that install beside them."""
    trainers = ("keras", "lightning", "transformers", "peft")
    install(session, "test", "torch", "loaders", "jax", *trainers, "mpi", "remote")
    folders = ("pytorch", "jax", "lightning", "transformers", "distributed")
    pytest(session, *(f"tests/frameworks/{name}" for name in folders))
    # A backend, or a registered device, is for the whole process, so each gets its own.
    pytest(session, "tests/frameworks/fake_pytorch_device")
    pytest(session, "tests/frameworks/keras", KERAS_BACKEND="torch")
    pytest(session, "tests/frameworks/keras", *AGAIN, KERAS_BACKEND="jax")


@nox.session(python="3.11")
def mindspore(session):
    install(session, "test", "mindspore")
    # The tests of its workers spend minutes waiting for MindSpore's cluster, so they run meanwhile.
    workers = "tests/frameworks/mindspore/test_mindspore_workers.py"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pytest, session, workers)
        pytest(session, "tests/frameworks/mindspore", f"--ignore={workers}")
        waiting.result()


@nox.session
def tensorflow(session):
    install(session, "test", "tensorflow", "tf-keras")
    pytest(session, "tests/frameworks/tensorflow", "tests/frameworks/tensorflow_eager")
    pytest(session, "tests/frameworks/tensorflow_workers")
    pytest(session, "tests/frameworks/keras", *AGAIN, KERAS_BACKEND="tensorflow")
    pytest(session, "tests/frameworks/keras", *ONLY_VARYING, TESTED_KERAS="tf_keras")


@nox.session(python="3.11")
def estimator(session):
    install(session, "test", "estimator")
    pytest(session, "tests/frameworks/estimator")
    pytest(session, "tests/frameworks/tensorflow", "tests/frameworks/tensorflow_eager", *AGAIN)
    pytest(session, "tests/frameworks/keras", *AGAIN)


@nox.session(python="3.7")
def ascend(session):
    """The stack that Ascend runs, and the oldest Python and libraries that the core supports."""
    install(session, "ascend")
    pytest(session, *QUICK, ROUNDS="50")
    pytest(session, "tests/frameworks/tensorflow", "tests/frameworks/estimator")
    drawing = ("tests/extras/test_compare.py", "tests/extras/plotting/test_plot.py")
    pytest(session, *CLI_AND_DASHBOARDS, *drawing, "-m", "not newer_python")
    pytest(session, "tests/extras/remote", *QUICK)


@nox.session(python="3.11")
def oldest(session):
    """The floors of what installs beside PyTorch; and Chainer with PyTorch."""
    install(session, "test", "oldest")
    no_tensorboard = "--ignore=tests/extras/dashboards/test_tensorboard.py"
    pytest(session, *CLI_AND_DASHBOARDS, no_tensorboard, "-m", "newer_python")
    folders = ("jax", "lightning", "transformers", "keras", "pytorch/test_accelerate.py")
    quick = ("-m", "not own_process")
    pytest(
        session, *(f"tests/frameworks/{name}" for name in folders), *quick, KERAS_BACKEND="torch"
    )
    pytest(session, "tests/frameworks/lightning", *quick, LIGHTNING_PACKAGE="pytorch_lightning")
    pytest(session, "tests/frameworks/chainer_torch", SETUPTOOLS_USE_DISTUTILS="stdlib")


@nox.session(python="3.11", default=False)
@nox.parametrize("framework", ["mindspore", "chainer"])
def oldest_alone(session, framework):
    install(session, "test", f"oldest-{framework}")
    pytest(session, f"tests/frameworks/{framework}")


@nox.session(python="3.11", default=False)
def oldest_torch(session):
    install(session, "test", "loaders", "oldest-torch")
    # It has no fused SGD on the CPU, and its compiled code does see a hook that is added later.
    pytest(session, "tests/frameworks/pytorch", "-m", "not newer_torch")


@nox.session(default=False)
@nox.parametrize(
    "python,framework", [("3.13", "torch"), ("3.13", "tensorflow"), ("3.12", "mindspore")]
)
def newest(session, framework):
    """The newest release of each living framework. PyTorch's takes several GB."""
    session.install("--upgrade", "-e", ".", "-r", "requirements/test.txt", *NEWEST[framework])
    if framework == "torch":
        folders = ("pytorch", "jax", "lightning", "transformers", "keras")
        pytest(session, *(f"tests/frameworks/{name}" for name in folders), KERAS_BACKEND="torch")
        pytest(session, "tests/frameworks/fake_pytorch_device")
        pytest(session, "tests/frameworks/keras", *AGAIN, KERAS_BACKEND="jax")
    elif framework == "tensorflow":
        pytest(session, "tests/frameworks/tensorflow", "tests/frameworks/tensorflow_eager")
        pytest(session, "tests/frameworks/keras", *AGAIN, KERAS_BACKEND="tensorflow")
    else:
        workers = "tests/frameworks/mindspore/test_mindspore_workers.py"
        pytest(session, "tests/frameworks/mindspore", f"--ignore={workers}")


@nox.session(python="3.11")
def chainer(session):
    install(session, "test", "chainer", "mpi")
    pytest(session, "tests/frameworks/chainer")


@nox.session(python="3.11", default=False, venv_backend="venv")
def windows(session):
    """A Windows Python under Wine. It needs micromamba, and Debian if Wine is missing."""
    home = Path(session.virtualenv.location, "wine")  # right below a venv, Python would join it
    python = home / "python"
    if not shutil.which("wine"):
        session.run_install("apt-get", "update", "-qq", external=True)
        install_wine = "apt-get install -y -qq --no-install-recommends wine wine64"
        session.run_install(*install_wine.split(), external=True)
    if not python.exists():
        create = "micromamba create -q -y --platform win-64 -c conda-forge python=3.11 -p"
        session.run_install(*create.split(), python, external=True)
    files = [f"-rrequirements/{name}.txt" for name in ("test", "cli", "windows")]
    target = ["--upgrade", "--target", python / "Lib/site-packages", "--platform", "win_amd64"]
    session.install("--no-compile", "--only-binary=:all:", *target, *files)
    env = {"WINEPREFIX": str(home / "prefix"), "WINEDEBUG": "-all", **ONE_THREAD}
    env["PYTHONPATH"] = f"Z:{Path('src').resolve()}"
    # Under Wine, Python starts only if its standard streams are pipes.
    piped = ["bash", "-c", 'set -o pipefail; : | wine "$@" 2>&1 | cat', "-", python / "python.exe"]
    extras = [f"tests/extras/test_{name}.py" for name in ("cli", "compare", "frames")]
    for folders in ([], extras):
        arguments = ["-m", "pytest", "-q", *folders, *session.posargs]
        session.run(*piped, *arguments, env=env, external=True)


@nox.session(python="3.11", default=False, tags=["bench"])
@nox.parametrize("framework", ["mindspore", "chainer"])
def bench_logger(session, framework):
    install(session, framework)
    session.run("python", f"benchmarks/{framework}_logger.py")
    session.run("python", "benchmarks/lag.py", framework)
    session.run("python", "benchmarks/trainer_snapshots.py", framework)


@nox.session(default=False, tags=["bench"])
def bench_tensorflow(session):
    install(session, "tensorflow")
    session.run("python", "benchmarks/session_hook.py")
    session.run("python", "benchmarks/lag.py", "tensorflow")
    for way in ("session", "eager", "keras"):
        script = "benchmarks/keras_tensorflow_snapshots.py"
        session.run("python", script, way, env={"KERAS_BACKEND": "tensorflow"})


@nox.session(default=False, tags=["bench"])
def bench_torch(session):
    install(session, "jax", "keras", "lightning", "peft", "peers", "remote")
    session.run("python", "benchmarks/per_step.py")
    for script in ("steering", "jax_values", "reading", "memory", "import_time", "live_progress"):
        session.run("python", f"benchmarks/{script}.py")
    session.run("python", "benchmarks/compare.py")
    session.run("python", "benchmarks/late_resume.py")
    session.run("python", "benchmarks/lora.py")
    for device in ("cpu", "cuda"):
        session.run("python", "benchmarks/background.py", device)
    session.run("python", "benchmarks/remote.py")
    session.run("python", "benchmarks/jax_snapshots.py")
    for backend in ("torch", "jax"):
        script = "benchmarks/keras_tensorflow_snapshots.py"
        session.run("python", script, "keras", env={"KERAS_BACKEND": backend})
    session.run("python", "benchmarks/growth.py")
    session.run("python", "benchmarks/bytecodes.py")
    session.run("python", "benchmarks/monitors.py")
    session.run("python", "benchmarks/defaults.py")
    session.run("python", "benchmarks/ranks.py")
    launcher = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "4"]
    for script in ("ranks", "shares"):
        session.run(*launcher, f"benchmarks/{script}.py", env={"GLOO_SOCKET_IFNAME": "lo"})
    session.run("python", "benchmarks/lightning_logger.py")
    for device in ("jax", "jax-short", "cuda"):
        session.run("python", "benchmarks/device.py", device)
    for device in ("jax", "cuda"):
        session.run("python", "benchmarks/slow_steps.py", device)
    session.run("python", "benchmarks/lag.py", "torch")


@nox.session(default=False, tags=["bench"])
def bench_plots(session):
    install(session, "cli", "extras")
    session.run("python", "benchmarks/page.py")
    session.run("python", "benchmarks/live_plot.py")


@nox.session(default=False)
def stress(session):
    install(session, "test", "cli", "remote")
    pytest(session, "tests/extras/remote/test_lost_machines.py", WHOLE="1")
    pytest(session, "tests/process/test_random_programs.py", ROUNDS="10000")
    session.run("python", "benchmarks/faults.py", "1000")
    session.run("python", "benchmarks/long_file.py")
