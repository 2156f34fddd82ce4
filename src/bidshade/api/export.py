"""`export_model`: a model's snapshot, with the native library and the bindings that serve it."""

import os
from pathlib import Path

from bidshade.core.errors import InputError
from bidshade.core.files import write_atomically
from bidshade.core.validation import validate_integer
from bidshade.export.native.linker import LIBRARY_FILE_NAME, find_linker, link_library, parse_architecture
from bidshade.export.scorer import Scorer
from bidshade.export.snapshot import write_snapshot
from bidshade.export.snapshot_format import SNAPSHOT_FILE_NAME
from bidshade.export.vectors import VECTORS_FILE_NAME, generate_requests, write_vectors
from bidshade.shading.shader import Shader

_TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "export" / "templates"
_VECTOR_COUNT = 2_000


def export_model(
    model: Shader | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    target: str | None = None,
    snapshot_only: bool = False,
    model_version: int | None = None,
) -> Path:
    """Write what a Go, Java, C or Python bidder needs to bid with a model in its own process.

    Each file is replaced atomically, and the snapshot last, so a running bidder may watch `out`.

    Parameters
    ----------
    model : Shader, str or path-like
        A shader, or a file written by `Shader.save`. Its goals and limits are exported, but not its budgets.
    out : str or path-like
        The output directory, which is created if needed.
    target : {"x86_64", "aarch64"}, optional
        The architecture of the Linux machines that load the library. By default, this machine's.
    snapshot_only : bool, default False
        Write only `model.snapshot` and its test vectors, which needs no linker.
    model_version : int, optional
        The number that the scorers report. By default, the number of results that the model has learned.

    Returns
    -------
    pathlib.Path
        The path of the snapshot.

    Raises
    ------
    InputError
        If `model` cannot be loaded, an argument is invalid, or there is no linker for `target`.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     export_model(Shader("unshaded"), directory, snapshot_only=True).name
    'model.snapshot'
    """
    directory, files = Path(out), {}
    if directory.exists() and not directory.is_dir():
        raise InputError(f"out must be a directory, but {directory} is a file")
    shader = model if isinstance(model, Shader) else Shader.load(model)
    version = validate_integer(
        shader.outcome_count if model_version is None else model_version, "model_version", 0, 2**53
    )
    if not snapshot_only:
        from bidshade.export.native.compiler import compile_object  # builds tables that a snapshot does not need

        architecture = parse_architecture(target)
        linker = find_linker(architecture)
        templates = (path for path in sorted(_TEMPLATE_DIRECTORY.rglob("*")) if path.is_file())
        files = {path.relative_to(_TEMPLATE_DIRECTORY): path.read_bytes() for path in templates}
        files[Path(LIBRARY_FILE_NAME)] = link_library(linker, compile_object(architecture))
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    with write_atomically(directory / SNAPSHOT_FILE_NAME) as temporary_path:
        write_snapshot(shader, temporary_path, version)
        scorer = Scorer(temporary_path)
        write_vectors(scorer, generate_requests(scorer, _VECTOR_COUNT), directory / VECTORS_FILE_NAME)
    return directory / SNAPSHOT_FILE_NAME
