"""The Lightning module, loops, output files and distributed launch. They reach a task only through `task.Task`."""
