"""Fine-tunes a small Qwen3.5 with transformers' Trainer and LoRA, and compares two loss curves.

The plain model gets a padded row for each document. The patched model gets each batch packed into
one row, with no padding. The curves agree only if nothing passes from one document to the next.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers

from deltarule.compat.transformers import patch

VOCABULARY = 32
BATCH = 8  # documents
LENGTHS = (4, 48)
CLOSE = 5e-3  # the largest gap in a step's loss; where FLA is installed, the plain model uses TF32
LEARNT = 0.9  # the last steps' loss, as a share of the first step's

Document = dict[str, list[int]]


@dataclass
class Result:
    losses: list[float]
    seconds: float


def seeded_model(seed: int) -> Any:
    """Two Gated DeltaNet layers and one of attention, with LoRA on every projection."""
    config = transformers.Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=3,
        layer_types=["linear_attention", "linear_attention", "full_attention"],
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        initializer_range=0.1,
    )
    torch.manual_seed(seed)
    model = transformers.Qwen3_5ForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # the default forgets within a token, and would hide a leak
            parameter.data.fill_(-4)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return peft.get_peft_model(model, lora)


def make_documents(count: int, seed: int) -> list[Document]:
    """Each counts up from a random token, in strides of 1, 2 or 3."""
    generator = torch.Generator().manual_seed(seed)
    documents = []
    for _ in range(count):
        first, stride, length = (
            int(torch.randint(*bounds, (), generator=generator))
            for bounds in ((0, VOCABULARY), (1, 4), LENGTHS)
        )
        documents.append({"input_ids": [(first + stride * i) % VOCABULARY for i in range(length)]})
    return documents


def padded(documents: list[Document]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(document["input_ids"]) for document in documents]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    tokens, mask = labels.clamp_min(0), (labels >= 0).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def train(model: Any, collator: Any, options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            max_steps=options.steps,
            per_device_train_batch_size=BATCH,
            learning_rate=5e-3,
            seed=options.seed,
            use_cpu=options.device == "cpu",
            dataloader_pin_memory=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # On several GPUs, Trainer would split a batch by rows, and a packed batch has one.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        documents = make_documents(options.steps * BATCH, options.seed)
        trainer = transformers.Trainer(
            model=model, args=arguments, train_dataset=documents, data_collator=collator
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    return Result([log["loss"] for log in trainer.state.log_history if "loss" in log], seconds)


def report(plain: Result, packed: Result) -> bool:
    """Prints the curves, and returns whether they agree and fall."""
    losses = torch.tensor([plain.losses, packed.losses], dtype=torch.float64)
    print(f"{'step':>7}  {'plain':>7}  {'packed':>7}")
    for step, pair in enumerate(losses.T, start=1):
        print(f"{step:7}  {pair[0]:7.4f}  {pair[1]:7.4f}")
    print(f"{'seconds':>7}  {plain.seconds:7.1f}  {packed.seconds:7.1f}")
    gap = float(losses.diff(dim=0).abs().max())
    print(f"The curves differ by at most {gap:.1e}.")
    return gap <= CLOSE and bool(losses[1, -3:].mean() <= LEARNT * losses[1, 0])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps: expected at least 1, got {options.steps}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device: there is no GPU here")

    plain, patched = seeded_model(options.seed), seeded_model(options.seed)
    patch(patched)
    # cuDNN would round the float32 convolutions to TF32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        unpacked = train(plain, padded, options)
        packed = train(patched, transformers.DataCollatorWithFlattening(), options)
    if report(unpacked, packed):
        return 0
    print("The curves disagree, or the loss has not fallen.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
