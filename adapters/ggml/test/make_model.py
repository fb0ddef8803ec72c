"""Writes a Qwen3.5 or Kimi Linear GGUF with seeded weights: four layers, 1024 wide."""

import argparse
from abc import ABC, abstractmethod

import gguf
import numpy as np
import numpy.typing as npt

LAYERS = 4  # three delta-rule layers and one of attention: both models' repeating unit
WIDTH = 1024
FEED_FORWARD = 3584
VOCABULARY = 4096
DELTA_DIM = 128
CONVOLUTION = 4


class Model(ABC):
    architecture: str
    feed_forward_norm: str

    def __init__(self, path: str, weight_type: gguf.GGMLQuantizationType) -> None:
        self.writer = gguf.GGUFWriter(path, self.architecture)
        self.weight_type = weight_type
        self.random = np.random.default_rng(0)

    @abstractmethod
    def describe(self) -> None: ...

    @abstractmethod
    def delta_layer(self, layer: str) -> None: ...

    @abstractmethod
    def attention_layer(self, layer: str) -> None: ...

    def floats(self, name: str, values: npt.ArrayLike) -> None:
        self.writer.add_tensor(name, np.asarray(values, dtype=np.float32))

    def norm(self, name: str, size: int = WIDTH) -> None:
        self.floats(f"{name}.weight", np.ones(size))

    def matrix(self, name: str, rows: int | tuple[int, int], columns: int = WIDTH) -> None:
        values = self.random.normal(0, columns**-0.5, np.append(rows, columns)).astype(np.float32)
        stored = gguf.quantize(values, self.weight_type)
        self.writer.add_tensor(f"{name}.weight", stored, raw_dtype=self.weight_type)

    def write(self) -> None:
        self.writer.add_block_count(LAYERS)
        self.writer.add_context_length(4096)
        self.writer.add_embedding_length(WIDTH)
        self.writer.add_feed_forward_length(FEED_FORWARD)
        self.writer.add_layer_norm_rms_eps(1e-6)
        self.writer.add_ssm_conv_kernel(CONVOLUTION)
        self.writer.add_tokenizer_model("none")
        self.writer.add_vocab_size(VOCABULARY)
        self.describe()
        self.matrix("token_embd", VOCABULARY)
        self.norm("output_norm")
        for index in range(LAYERS):
            layer = f"blk.{index}"
            (self.attention_layer if index % 4 == 3 else self.delta_layer)(layer)
            self.norm(f"{layer}.attn_norm")
            self.norm(f"{layer}.{self.feed_forward_norm}")
            self.matrix(f"{layer}.ffn_gate", FEED_FORWARD)
            self.matrix(f"{layer}.ffn_up", FEED_FORWARD)
            self.matrix(f"{layer}.ffn_down", WIDTH, FEED_FORWARD)
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


class Qwen(Model):
    """The 0.8B model's sizes."""

    architecture = "qwen35"
    feed_forward_norm = "post_attention_norm"
    DELTA_HEADS = 16
    ATTENTION_HEADS = 8
    ATTENTION_KV_HEADS = 2
    ATTENTION_DIM = 256

    def describe(self) -> None:
        writer = self.writer
        writer.add_head_count(self.ATTENTION_HEADS)
        writer.add_head_count_kv(self.ATTENTION_KV_HEADS)
        writer.add_key_length(self.ATTENTION_DIM)
        writer.add_value_length(self.ATTENTION_DIM)
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_inner_size(self.DELTA_HEADS * DELTA_DIM)
        writer.add_ssm_state_size(DELTA_DIM)
        writer.add_ssm_time_step_rank(self.DELTA_HEADS)
        writer.add_ssm_group_count(self.DELTA_HEADS)

    def delta_layer(self, layer: str) -> None:
        channels = self.DELTA_HEADS * DELTA_DIM
        self.matrix(f"{layer}.attn_qkv", 3 * channels)
        self.matrix(f"{layer}.attn_gate", channels)
        self.matrix(f"{layer}.ssm_alpha", self.DELTA_HEADS)
        self.matrix(f"{layer}.ssm_beta", self.DELTA_HEADS)
        self.matrix(f"{layer}.ssm_out", WIDTH, channels)
        self.norm(f"{layer}.ssm_norm", DELTA_DIM)
        taps = self.random.normal(0, 0.5, (3 * channels, CONVOLUTION))
        self.floats(f"{layer}.ssm_conv1d.weight", taps)
        self.floats(f"{layer}.ssm_dt.bias", self.random.uniform(-5, -2, self.DELTA_HEADS))
        self.floats(f"{layer}.ssm_a", self.random.uniform(-2, -0.1, self.DELTA_HEADS))

    def attention_layer(self, layer: str) -> None:
        channels = self.ATTENTION_HEADS * self.ATTENTION_DIM
        self.matrix(f"{layer}.attn_q", 2 * channels)
        self.matrix(f"{layer}.attn_k", self.ATTENTION_KV_HEADS * self.ATTENTION_DIM)
        self.matrix(f"{layer}.attn_v", self.ATTENTION_KV_HEADS * self.ATTENTION_DIM)
        self.matrix(f"{layer}.attn_output", WIDTH, channels)
        self.norm(f"{layer}.attn_q_norm", self.ATTENTION_DIM)
        self.norm(f"{layer}.attn_k_norm", self.ATTENTION_DIM)


class Kimi(Model):
    """Kimi Linear's heads, with dense layers in place of its experts."""

    architecture = "kimi-linear"
    feed_forward_norm = "ffn_norm"
    HEADS = 32
    LATENT_DIM = 512
    SHARED_DIM = 64  # of a key, for all heads
    HEAD_DIM = 128

    def describe(self) -> None:
        writer = self.writer
        writer.add_head_count(self.HEADS)
        writer.add_head_count_kv([int(index % 4 == 3) for index in range(LAYERS)])
        writer.add_kda_head_dim(DELTA_DIM)
        writer.add_kv_lora_rank(self.LATENT_DIM)
        writer.add_rope_dimension_count(self.SHARED_DIM)
        writer.add_key_length(self.LATENT_DIM + self.SHARED_DIM)
        writer.add_value_length(self.LATENT_DIM)
        writer.add_key_length_mla(self.HEAD_DIM + self.SHARED_DIM)
        writer.add_value_length_mla(self.HEAD_DIM)
        writer.add_leading_dense_block_count(LAYERS)
        writer.add_expert_feed_forward_length(FEED_FORWARD)
        writer.add_expert_shared_count(1)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        self.matrix("output", VOCABULARY)

    def delta_layer(self, layer: str) -> None:
        channels = self.HEADS * DELTA_DIM
        for part in "qkv":
            self.matrix(f"{layer}.attn_{part}", channels)
            taps = self.random.normal(0, 0.5, (channels, 1, CONVOLUTION))
            self.floats(f"{layer}.ssm_conv1d_{part}.weight", taps)
        for gate in "fg":
            self.matrix(f"{layer}.ssm_{gate}_a", DELTA_DIM)
            self.matrix(f"{layer}.ssm_{gate}_b", channels, DELTA_DIM)
        self.matrix(f"{layer}.ssm_beta", self.HEADS)
        self.matrix(f"{layer}.attn_output", WIDTH, channels)
        self.norm(f"{layer}.ssm_norm", DELTA_DIM)
        self.floats(f"{layer}.ssm_dt.bias", self.random.uniform(-5, -2, channels))
        self.floats(f"{layer}.ssm_a", self.random.uniform(-2, -0.1, (self.HEADS, 1)))

    def attention_layer(self, layer: str) -> None:
        self.matrix(f"{layer}.attn_q", self.HEADS * (self.HEAD_DIM + self.SHARED_DIM))
        self.matrix(f"{layer}.attn_kv_a_mqa", self.LATENT_DIM + self.SHARED_DIM)
        self.norm(f"{layer}.attn_kv_a_norm", self.LATENT_DIM)
        self.matrix(f"{layer}.attn_k_b", (self.HEADS, self.LATENT_DIM), self.HEAD_DIM)
        self.matrix(f"{layer}.attn_v_b", (self.HEADS, self.HEAD_DIM), self.LATENT_DIM)
        self.matrix(f"{layer}.attn_output", WIDTH, self.HEADS * self.HEAD_DIM)


if __name__ == "__main__":
    models = {model.architecture: model for model in (Qwen, Kimi)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--architecture", choices=models, default=Qwen.architecture)
    parser.add_argument("--type", choices=["F32", "F16", "Q8_0", "Q4_0"], default="F32")
    options = parser.parse_args()
    models[options.architecture](options.path, gguf.GGMLQuantizationType[options.type]).write()
