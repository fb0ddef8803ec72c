"""Writes a Qwen3.5 GGUF with seeded weights: four layers at the 0.8B model's sizes."""

import argparse

import gguf
import numpy as np
import numpy.typing as npt

LAYERS = 4  # three Gated DeltaNet layers and one of attention: the model's repeating unit
WIDTH = 1024
FEED_FORWARD = 3584
VOCABULARY = 4096
DELTA_HEADS = 16
DELTA_DIM = 128
CONVOLUTION = 4
ATTENTION_HEADS = 8
ATTENTION_KV_HEADS = 2
ATTENTION_DIM = 256


class Model:
    def __init__(self, path: str, weight_type: gguf.GGMLQuantizationType) -> None:
        self.writer = gguf.GGUFWriter(path, "qwen35")
        self.weight_type = weight_type
        self.random = np.random.default_rng(0)

    def describe(self) -> None:
        writer = self.writer
        writer.add_block_count(LAYERS)
        writer.add_context_length(4096)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(FEED_FORWARD)
        writer.add_head_count(ATTENTION_HEADS)
        writer.add_head_count_kv(ATTENTION_KV_HEADS)
        writer.add_key_length(ATTENTION_DIM)
        writer.add_value_length(ATTENTION_DIM)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(CONVOLUTION)
        writer.add_ssm_inner_size(DELTA_HEADS * DELTA_DIM)
        writer.add_ssm_state_size(DELTA_DIM)
        writer.add_ssm_time_step_rank(DELTA_HEADS)
        writer.add_ssm_group_count(DELTA_HEADS)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(VOCABULARY)

    def floats(self, name: str, values: npt.ArrayLike) -> None:
        self.writer.add_tensor(name, np.asarray(values, dtype=np.float32))

    def norm(self, name: str, size: int = WIDTH) -> None:
        self.floats(f"{name}.weight", np.ones(size))

    def matrix(self, name: str, rows: int, columns: int = WIDTH) -> None:
        values = self.random.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        stored = gguf.quantize(values, self.weight_type)
        self.writer.add_tensor(f"{name}.weight", stored, raw_dtype=self.weight_type)

    def delta_layer(self, layer: str) -> None:
        channels = DELTA_HEADS * DELTA_DIM
        self.matrix(f"{layer}.attn_qkv", 3 * channels)
        self.matrix(f"{layer}.attn_gate", channels)
        self.matrix(f"{layer}.ssm_alpha", DELTA_HEADS)
        self.matrix(f"{layer}.ssm_beta", DELTA_HEADS)
        self.matrix(f"{layer}.ssm_out", WIDTH, channels)
        self.norm(f"{layer}.ssm_norm", DELTA_DIM)
        taps = self.random.normal(0, 0.5, (3 * channels, CONVOLUTION))
        self.floats(f"{layer}.ssm_conv1d.weight", taps)
        self.floats(f"{layer}.ssm_dt.bias", self.random.uniform(-5, -2, DELTA_HEADS))
        self.floats(f"{layer}.ssm_a", self.random.uniform(-2, -0.1, DELTA_HEADS))

    def attention_layer(self, layer: str) -> None:
        channels = ATTENTION_HEADS * ATTENTION_DIM
        self.matrix(f"{layer}.attn_q", 2 * channels)
        self.matrix(f"{layer}.attn_k", ATTENTION_KV_HEADS * ATTENTION_DIM)
        self.matrix(f"{layer}.attn_v", ATTENTION_KV_HEADS * ATTENTION_DIM)
        self.matrix(f"{layer}.attn_output", WIDTH, channels)
        self.norm(f"{layer}.attn_q_norm", ATTENTION_DIM)
        self.norm(f"{layer}.attn_k_norm", ATTENTION_DIM)

    def write(self) -> None:
        self.describe()
        self.matrix("token_embd", VOCABULARY)
        self.norm("output_norm")
        for index in range(LAYERS):
            layer = f"blk.{index}"
            (self.attention_layer if index % 4 == 3 else self.delta_layer)(layer)
            self.norm(f"{layer}.attn_norm")
            self.norm(f"{layer}.post_attention_norm")
            self.matrix(f"{layer}.ffn_gate", FEED_FORWARD)
            self.matrix(f"{layer}.ffn_up", FEED_FORWARD)
            self.matrix(f"{layer}.ffn_down", WIDTH, FEED_FORWARD)
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--type", choices=["F32", "Q8_0", "Q4_0"], default="F32")
    options = parser.parse_args()
    Model(options.path, gguf.GGMLQuantizationType[options.type]).write()
