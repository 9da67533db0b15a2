"""The recipe causal_lm, through the engine."""

import peft
import pytest
import torch
import transformers

from tests.harness.commands import preload
from tests.harness.language import CHATML, examples, tiny_model, write_examples
from tests.harness.project import assert_same_state
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.runner import OnnxRunner
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.runs.report import describe
from trainrelay.store.mlflow.registered_model import RegisteredModel

pytestmark = pytest.mark.xdist_group("zoo-recipes")

KILL = "train.hooks=[{target: trainrelay.model_zoo.faults:KillOnce, args: {step: 5}}]"
ON_CPU = ["train.device=cpu", "export.provider=cpu", "data.workers=0"]


@pytest.fixture
def ready(project, monkeypatch):
    def ready(family, kind, template=None):
        preload("trainrelay.model_zoo.language.model", "trainrelay.model_zoo.language.data")
        project.recipe = "causal_lm"
        monkeypatch.setenv("DATA", str(write_examples(project.root / "rows.jsonl", kind)))
        monkeypatch.setenv(
            "MODEL", str(base := tiny_model(project.root / "base", family, template))
        )
        return base

    return ready


def test_a_kill_changes_nothing(project, ready):
    ready("gpt2", "messages")
    short = [*ON_CPU, "train.steps=7", "checkpoint.every={steps: 2}", "train.accumulate=2"]
    short += ["model.args.gradient_checkpointing=true", "model.args.lora.lora_dropout=0.1"]
    calm, killed = project.train(*short, id="calm"), project.train(*short, KILL, id="killed")
    found = describe(killed.run)
    assert found["attempts"][1]["resumed_from"] in (2, 3, 4)
    assert found["metric"]["name"] == "loss"
    assert_same_state(calm.run, killed.run)


@pytest.mark.slow
def test_the_champion_writes_what_peft_writes_and_the_next_night_starts_from_it(project, ready):
    base = ready("llama", "messages", CHATML)
    project.use_mlflow()
    settings = [*ON_CPU, "train.optimizer.args.lr=0.03"]
    run_pipeline(first := project.open(*settings, "train.epochs=10"), PLAIN_TASKS)
    assert describe(first.run)["promoted"]

    version = ModelArtifact.open(
        RegisteredModel(project.store.connection, "causal_lm").files(1), ""
    )
    processor, signature = version.load_processor(), version.signature
    run = OnnxRunner(version.onnx_files()[0], [each["name"] for each in signature["inputs"]])
    messages = examples("messages")[1]["messages"][:1]
    (found,) = processor.predict(run, [processor.read({"messages": messages})], signature)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base),
        version.file("adapter/adapter_config.json").parent,
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    written = model.generate(torch.tensor([prompt]), max_new_tokens=40)[0, len(prompt) :]
    assert found["text"] == tokenizer.decode(written, skip_special_tokens=True)
    assert found["text"].startswith("The ") and found["finish_reason"] == "stop"

    champion = "warm_start.from=models:/causal_lm@champion"
    still = "train.optimizer.args.lr=0", "train.steps=1"
    second = project.train(*ON_CPU, champion, *still, id="two")
    loss = describe(first.run)["metric"]["value"]
    assert describe(second.run)["metric"]["value"] == pytest.approx(loss, abs=1e-4)
