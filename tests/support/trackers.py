"""Reads results back through TensorBoard's and MLflow's own APIs."""


def read_tensorboard_scalars(directory):
    """Return the `(step, value)` pairs of each tag in the event files of `directory`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
    return {
        tag: [(point.step, point.value) for point in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def list_mlflow_runs(client, name):
    """Return the runs of the MLflow experiment `name`, sorted by run name."""
    experiment = client.get_experiment_by_name(name)
    runs = client.search_runs([experiment.experiment_id]) if experiment else []
    return sorted(runs, key=lambda run: run.info.run_name)


def read_mlflow_history(client, run, key):
    """Return the sorted `(step, value)` pairs of the metric `key` in `run`."""
    points = client.get_metric_history(run.info.run_id, key)
    return sorted((point.step, point.value) for point in points)
