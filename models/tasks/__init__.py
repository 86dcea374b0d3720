"""The learning tasks. Each implements `gnnsparse.models.training.task.Task`."""
