import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import UNLABELLED, NodeData
from gnnsparse.datasets.splits import Split
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training.task import Batch, NetworkOutput


def create_task(y, class_count):
    split = Split(*torch.arange(len(y), device=y.device).chunk(3))
    return NodeTask(Dataset("labels", NodeData(None, None, y, class_count, split)))


def compute_scores(logits, task):
    return task.evaluate(None, NetworkOutput(logits))[:2]


def test_binary_task_is_scored_by_roc_auc_with_ties(device):
    y, logits = torch.randint(2, (300,)), torch.randint(4, (300, 2)).float()
    task = create_task(y.to(device), 2)

    assert task.metric.key == "rocauc"
    for actual, nodes in zip(compute_scores(logits.to(device), task), torch.arange(300).chunk(3)[1:], strict=True):
        assert float(actual) == pytest.approx(roc_auc_score(y[nodes], logits[nodes, 1] - logits[nodes, 0]))


def test_multilabel_task_skips_unknown_cells_and_constant_labels(device):
    y, logits = torch.randint(-1, 2, (300, 4), dtype=torch.int8), torch.randn(300, 4).bfloat16()
    y[:, 3] = 0
    task, is_known = create_task(y.to(device), 4), y != UNLABELLED
    label_scores = [
        roc_auc_score(y[200:, index][is_known[200:, index]], logits[200:, index][is_known[200:, index]].float())
        for index in range(3)
    ]
    loss = F.binary_cross_entropy_with_logits(logits[:100][is_known[:100]].float(), y[:100][is_known[:100]].float())

    assert task.metric.key == "rocauc"
    assert float(compute_scores(logits.to(device), task)[1]) == pytest.approx(sum(label_scores) / 3)
    batch = Batch(logits.to(device), None, task.get_targets())
    assert float(task.compute_loss(lambda x, _: x, batch) / task.count_loss_terms(batch.targets)) == pytest.approx(
        float(loss), rel=1e-5
    )
    assert task.compute_baseline_score() == 0.5


def test_baseline_predicts_majority_training_class():
    task = create_task(torch.tensor([2, 2, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2]), 3)

    assert task.metric.key == "accuracy"
    assert task.compute_baseline_score() == 0.25


def test_non_finite_logits_score_nan():
    logits = torch.zeros(6, 3)
    logits[0, 0] = torch.nan

    assert torch.stack(compute_scores(logits, create_task(torch.zeros(6).long(), 3))).isnan().all()


def test_split_part_with_one_class_is_rejected():
    with pytest.raises(TrainingError, match="the 2 validation nodes all have the same label"):
        create_task(torch.tensor([0, 1, 1, 1, 0, 1]), 2).validate()
