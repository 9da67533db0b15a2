"""The tabular recipe beside scikit-learn's models, on its bundled tables and the same folds.

python benchmarks/tabular.py [--folds N]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from sklearn import datasets, ensemble, linear_model, model_selection, pipeline, preprocessing

from trainrelay import telemetry

TABLES = {"breast_cancer": True, "wine": True, "diabetes": False}
"""Whether each one's target is a class."""


def recipe_predictions(train, test, classifies: bool) -> np.ndarray:
    """From the exported file and its processor. The recipe splits `train` again, to validate."""
    from trainrelay.artifact.model_artifact import ModelArtifact
    from trainrelay.artifact.runner import OnnxRunner
    from trainrelay.flows import pipeline as flow
    from trainrelay.flows.task_set import PLAIN_TASKS
    from trainrelay.recipe.load import load
    from trainrelay.runs import lifecycle
    from trainrelay.store.folder import FolderStore

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(DATA=f"{scratch}/rows.csv", TARGET="target", TRAINRELAY_HOME=scratch)
        train.to_csv(os.environ["DATA"], index=False)
        store = FolderStore(Path(scratch, "store"))
        context = lifecycle.open_run(store, load("tabular", ["promote=null"]), "fold")
        with context.tracked():
            flow.train(context, PLAIN_TASKS, on_save=lambda _: None)
            (export,) = flow.export_and_validate(context, PLAIN_TASKS)
        artifact = ModelArtifact.open(context.run.files, export.folder)
        processor, signature = artifact.load_processor(), artifact.signature
        runner = OnnxRunner(artifact.onnx_files()[0], [e["name"] for e in signature["inputs"]])
        rows = [processor.read(row) for row in test.to_dict("records")]
        found = processor.predict(runner, rows, signature)
    return np.array([float(each["label" if classifies else "value"]) for each in found])


def peers(classifies: bool) -> dict:
    trees = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
    linear = linear_model.LogisticRegression() if classifies else linear_model.RidgeCV()
    return {
        "HistGradientBoosting": trees[not classifies](random_state=0),
        "linear": pipeline.make_pipeline(preprocessing.StandardScaler(), linear),
    }


def figure(errors: np.ndarray, classifies: bool) -> np.ndarray:
    return (errors == 0).mean(-1) if classifies else np.sqrt((errors**2).mean(-1))


def compare(name: str, classifies: bool, folds: int) -> str:
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    inputs, target = frame.drop(columns="target"), frame.target.to_numpy()
    splits = list(model_selection.KFold(folds, shuffle=True, random_state=0).split(frame))
    errors = {
        peer: model_selection.cross_val_predict(model, inputs, target, cv=splits) - target
        for peer, model in peers(classifies).items()
    }
    ours = np.empty(len(frame))
    for train, test in splits:
        ours[test] = recipe_predictions(frame.iloc[train], inputs.iloc[test], classifies)
    ours -= target
    best = (max if classifies else min)(errors.values(), key=lambda e: figure(e, classifies))
    draws = np.random.default_rng(0).integers(len(frame), size=(2000, len(frame)))
    gaps = figure(ours[draws], classifies) - figure(best[draws], classifies)
    low, high = np.percentile(gaps, [2.5, 97.5])
    figures = (f"{figure(each, classifies):.4g}" for each in (ours, *errors.values()))
    metric = "accuracy" if classifies else "RMSE"
    return f"| {name} | {metric} | {' | '.join(figures)} | {low:+.2g} to {high:+.2g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folds", type=int, default=5)
    folds = parser.parse_args().folds
    telemetry.turn_off()
    print(f"| table | metric | tabular | {' | '.join(peers(True))} | beside the better one |")
    for name, classifies in TABLES.items():
        print(compare(name, classifies, folds), flush=True)


if __name__ == "__main__":
    main()
