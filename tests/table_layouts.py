"""Writers of one log in each layout of a table, for the tests of the readers."""

from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import scipy.io
from sample_tables import make_times

TAGS = "temp", "target", "valve"
Writer = Callable[[pl.DataFrame, Path], list[Path]]


def simulate_loop(seed: int, row_count: int = 120, period: float = 60) -> pl.DataFrame:
    """Return a wide table of a noisy lag under PI control, with irregular setpoint steps."""
    rng, rows = np.random.default_rng(seed), []
    temp = target = valve = 50.0
    error = 0.0
    for is_step in rng.random(row_count) < 0.06:
        target = float(rng.integers(40, 60)) if is_step else target
        last_error, error = error, target - temp
        valve += 0.5 * (error - last_error) + 0.2 * error
        rows.append((temp, target, valve))
        temp = 0.8 * temp + 0.2 * valve + rng.normal(0, 0.2)
    frame = pl.DataFrame(np.round(rows, 4), list(TAGS), orient="row")
    return frame.insert_column(0, pl.Series("time", make_times(row_count, period)))


def list_samples(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` as a long table, in which the setpoint is stored on change."""
    samples = frame.unpivot(index="time", variable_name="tag")
    is_change = pl.col("value").ne_missing(pl.col("value").shift().over("tag"))
    return samples.filter((pl.col("tag") != "target") | is_change).sort("time", maintain_order=True)


def split_tags(frame: pl.DataFrame) -> dict[str, pl.DataFrame]:
    return {tag: list_samples(frame).filter(tag=tag).drop("tag") for tag in TAGS}


def write_table(frame: pl.DataFrame, directory: Path, name: str = "log") -> list[Path]:
    frame.write_csv(path := directory / f"{name}.csv", datetime_format="%F %X%.f")
    return [path]


def write_parquet(frame: pl.DataFrame, directory: Path) -> list[Path]:
    samples = list_samples(frame).with_columns(pl.col("tag").cast(pl.Categorical), quality=192)
    samples.write_parquet(path := directory / "log.parquet")
    return [path]


def write_overlapping_exports(frame: pl.DataFrame, directory: Path) -> list[Path]:
    samples = list_samples(frame)
    parts = samples[len(samples) // 2 - 9 :], samples[: len(samples) // 2]
    return [write_table(part, directory, f"part{i}")[0] for i, part in enumerate(parts)]


def write_tag_files(frame: pl.DataFrame, directory: Path) -> list[Path]:
    return [write_table(x, directory, tag)[0] for tag, x in split_tags(frame).items()]


def write_tag_times(frame: pl.DataFrame, directory: Path) -> list[Path]:
    columns = [
        x.rename({"time": "time" if tag == "temp" else f"{tag} time", "value": tag})
        for tag, x in split_tags(frame).items()
    ]
    return write_table(pl.concat(columns, how="horizontal_extend"), directory)


def write_sparse(frame: pl.DataFrame, directory: Path) -> list[Path]:
    return write_table(list_samples(frame).pivot("tag", index="time"), directory)


def write_diagonal(frame: pl.DataFrame, directory: Path) -> list[Path]:
    """Write a sparse wide table that has one value in each row."""
    columns = {tag: pl.when(tag=tag).then("value") for tag in TAGS}
    return write_table(list_samples(frame).select("time", **columns), directory)


def write_transposed(frame: pl.DataFrame, directory: Path) -> list[Path]:
    rows = frame.cast(pl.String).transpose(include_header=True)
    rows.write_csv(path := directory / "log.csv", include_header=False)
    return [path]


def list_vectors(frame: pl.DataFrame) -> dict[str, np.ndarray]:
    seconds = (pl.col("time") - pl.first("time")).dt.total_milliseconds() / 1000
    return {x.name: x.to_numpy() for x in frame.with_columns(time=seconds)}


def write_matlab_5(frame: pl.DataFrame, directory: Path) -> list[Path]:
    scipy.io.savemat(path := directory / "log.mat", list_vectors(frame), do_compression=True)
    return [path]


def save_matlab_7_3(path: Path, variables: dict) -> None:
    """Save a dict as a struct, a list of dicts as a struct array, and another list as cells."""

    def add_value(group: h5py.Group, name: str, value) -> h5py.HLObject:
        if isinstance(value, dict):
            item = group.create_group(name)
            for field, x in value.items():
                add_value(item, field, x)
        elif isinstance(value, list) and isinstance(value[0], dict):
            item = group.create_group(name)
            for field in value[0]:
                del add_value(item, field, [x[field] for x in value]).attrs["MATLAB_class"]
        elif isinstance(value, list):
            pool = group.file.require_group("#refs#")
            references = [[add_value(pool, str(len(pool)), x).ref] for x in value]
            item = group.create_dataset(name, data=references, dtype=h5py.ref_dtype)
            item.attrs["MATLAB_class"] = np.bytes_("cell")
        elif isinstance(value, str):
            item = group.create_dataset(name, data=[[ord(x)] for x in value], dtype=np.uint16)
            item.attrs["MATLAB_class"] = np.bytes_("char")
        else:
            item = group.create_dataset(name, data=np.atleast_2d(np.transpose(value)))
            item.attrs["MATLAB_class"] = np.bytes_("double")
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            add_value(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_matlab_7_3(frame: pl.DataFrame, directory: Path) -> list[Path]:
    save_matlab_7_3(path := directory / "log.mat", list_vectors(frame))
    return [path]


def write_npz(frame: pl.DataFrame, directory: Path) -> list[Path]:
    np.savez(path := directory / "log.npz", allow_pickle=False, **list_vectors(frame))
    return [path]


WRITERS: dict[str, Writer] = {
    "long": lambda x, y: write_table(list_samples(x).with_columns(quality=pl.lit("Good")), y),
    "long, by tag": lambda x, y: write_table(list_samples(x).sort("tag", "time"), y),
    "long, newest first": lambda x, y: write_table(list_samples(x).reverse(), y),
    "long Parquet": write_parquet,
    "long, overlapping exports": write_overlapping_exports,
    "file for each tag": write_tag_files,
    "time for each tag": write_tag_times,
    "sparse": write_sparse,
    "diagonal": write_diagonal,
    "transposed": write_transposed,
    "MATLAB 5": write_matlab_5,
    "MATLAB 7.3": write_matlab_7_3,
    "NPZ vectors": write_npz,
}
