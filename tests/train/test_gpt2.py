"""GPT-2 in C++ against Transformers: a tiny one, and in the slow suite the real distilgpt2."""

import json

import numpy as np
import pytest
import torch

from harness import PYTHON, ROOT
from programs import EXAMPLES, SOURCES, metrics_in, on_ranks, run_jobs

LENGTH, STEPS = 32, 20


@pytest.fixture(params=["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)])
def folder(request, lab):
    """With the model, and tokens.bin."""
    from transformers import GPT2Config, GPT2LMHeadModel

    folder = lab.scratch / "model"
    if request.param != "tiny":
        command = [PYTHON, SOURCES / "tokenize_text.py", request.param, ROOT / "docs/design.md", folder]
        assert lab.run(command).status == 0
        return folder
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=64, n_embd=32, n_layer=2, n_head=4, initializer_range=0.3)
    GPT2LMHeadModel(config).save_pretrained(folder, max_shard_size="40KB")
    np.random.default_rng(0).integers(50, size=40 * LENGTH, dtype="<u2").tofile(folder / "tokens.bin")
    return folder


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def tokens_in(folder):
    return torch.from_numpy(np.fromfile(folder / "tokens.bin", "<u2").astype("int64"))


@pytest.mark.slow
def test_logits_and_greedy_text_match_whatever_each_rank_asks(lab, folder):
    model, text = load(folder), tokens_in(folder).tolist()
    prompts = [[text[:9], text[20:22], text[30:35]], [], [text[40:41]]]

    def greedy(prompt, end):
        whole = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=8,
            eos_token_id=end,
            pad_token_id=end + 1,
            do_sample=False,
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        )
        return whole[0, len(prompt) :].tolist()

    end = greedy(prompts[2][0], model.config.vocab_size)[2]
    expected = [[greedy(prompt, end) for prompt in own] for own in prompts]
    assert len({len(response) for own in expected for response in own}) > 1
    logits = model(torch.tensor([prompts[0][0]])).logits.flatten()

    jobs = [
        {"gpt2": folder, "stage": stage, "prompts": prompts, "new_tokens": 8, "end_token": end}
        for stage in (0, 3)
    ]
    for job in run_jobs(lab, 3, jobs):
        for seen, own in zip(job["seen"], expected, strict=True):
            assert seen["responses"] == seen["responses_with_weights"] == own
            # One checks the request and one the replicas. None is made for a token.
            assert seen["calls_with_weights"] == 2
            torch.testing.assert_close(torch.tensor(seen["logits"]), logits, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_fine_tuning_follows_trainer_and_transformers_loads_the_result(lab, folder):
    from transformers import Trainer, TrainingArguments

    # Whole rounds only, as two ranks fill up a last one and a single process does not.
    rows = tokens_in(folder).unfold(0, LENGTH, LENGTH)[:24]
    rows.numpy().astype("<u2").tofile(folder / "tokens.bin")
    # Trainer would count the first label too, which adds no loss.
    samples = [{"input_ids": row, "labels": torch.cat([torch.tensor([-100]), row[1:]])} for row in rows]
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "seed": 42,
        "data_seed": 42,
        "logging_steps": 1,
    }
    arguments = TrainingArguments(lab.scratch, use_cpu=True, save_strategy="no", report_to=[], **settings)
    trainer = Trainer(load(folder), arguments, train_dataset=samples)
    trainer.train()
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]

    config = lab.scratch / "config.yaml"
    config.write_text("num_processes: 2\ndeepspeed_config:\n  zero_stage: 1\n  gradient_clipping: 1.0\n")
    command = [EXAMPLES / "finetune_gpt2", f"--model={folder}", f"--tokens={folder}/tokens.bin"]
    command += [f"--steps={STEPS}", f"--length={LENGTH}", "--dropout=0"]
    assert "no launcher started this process" in lab.run([*command, f"--config={config}"]).stderr

    for stage in range(4):
        out = lab.scratch / f"stage-{stage}"
        choice = f"--config={config}" if stage == 1 else f"--zero-stage={stage}"
        lab.run(on_ranks(2, *command, choice, f"--out={out}")).assert_healthy()
        assert metrics_in(out, "loss") == pytest.approx(losses, abs=1e-3)
        assert load(out)(rows[:4], labels=rows[:4]).loss.item() == pytest.approx(
            trainer.model(rows[:4], labels=rows[:4]).loss.item(), abs=1e-3
        )


@pytest.mark.slow
def test_a_model_is_built_saved_and_loaded_without_ever_being_whole_on_a_rank(lab):
    sizes = {"small": 64, "large": 1024}
    peaks = {}
    for name, width in sizes.items():
        (lab.scratch / name).mkdir()
        config = {"vocab_size": 100, "n_embd": width, "n_layer": 6, "n_head": 4}
        (lab.scratch / name / "config.json").write_text(json.dumps(config))
        job = {"gpt2": lab.scratch / name, "stage": 3}
        _, last = run_jobs(lab, 4, [job | {"load": False, "save": True}, job])
        peaks[name] = max(seen["peak_kib"] for seen in last["seen"]) * 1024
        (lab.scratch / name / "model.safetensors").unlink()
    whole = 6 * 12 * 1024**2 * 4
    assert (
        peaks["large"] - peaks["small"] < 0.75 * whole
    )  # A quarter is its share, and one tensor passes at a time.
