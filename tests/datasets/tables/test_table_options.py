"""The table options, through train.py."""

import numpy as np
import pandas as pd

from gnnsparse.models.checkpoint import load_checkpoint

SHORT_RUN = "--epochs", 2, "--hidden", 4, "--accelerator", "cpu"


def test_errors_name_options_that_resolve_them_and_prediction_reuses_the_encoding(command):
    rng, ids = np.random.default_rng(0), np.arange(60)
    nodes = pd.DataFrame({"paper": rng.permutation(ids), "size": np.where(ids % 7, rng.random(60), np.nan)})
    nodes = nodes.assign(soil=rng.choice(["clay", "sand"], 60), code=ids % 3, is_test=ids >= 45, kind=ids % 3 - 1)
    nodes.to_csv("nodes.csv")
    pd.DataFrame({"to_paper": ids, "from_paper": ids[::-1], "score": ids / 10}).to_parquet("edges.parquet")
    files, options = ["--edges", "edges.parquet", "--nodes", "nodes.csv"], ["--label", "kind", *SHORT_RUN]

    for option, *values in (
        ("--id", "paper"),
        ("--edge-columns", "from_paper", "to_paper", "score"),
        ("--negative-labels", "class"),
        ("--ignore", "code"),
    ):
        assert option in command(*files, *options, fails=True)
        options += [option, *values]
    command(*files, *options, "--out", "run")
    encoding, trained = load_checkpoint("run/best.ckpt").info.encoding, pd.read_csv("run/predictions.csv")

    assert (encoding.weights, encoding.indicators) == ("values", ["size"])
    assert encoding.categories == {"soil": ["clay", "sand"]}
    assert (trained["split"] == "test").tolist() == nodes["is_test"].tolist()

    edge_columns = "--edge-columns", "from_paper", "to_paper", "score"
    command("--predict", "run/best.ckpt", *files, *edge_columns, "--accelerator", "cpu", "--out", "predicted")
    pd.testing.assert_frame_equal(pd.read_csv("predicted/predictions.csv"), trained.drop(columns=["label", "split"]))
