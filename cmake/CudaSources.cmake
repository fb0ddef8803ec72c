# The GPU sources, by the chips that they are compiled for.

# For every GPU from sm_80 on.
set(portable_sources
    backward/common/copy_inputs.cu
    backward/common/list_chunks.cu
    backward/common/prepare_channels.cu
    backward/common/prepare_scalar.cu
    backward/common/sum_gates.cu
    backward/common/sum_parts.cu
    backward/launch.cu
    backward/layer/convolution_gradients.cu
    backward/layer/gates.cu
    backward/layer/norm.cu
    backward/sm80/channel_gradients.cu
    backward/sm80/scalar_gradients.cu
    backward/sm80/scan.cu
    decode/direct.cu
    decode/direct_layer.cu
    decode/flush_log.cu
    decode/heads.cu
    decode/strips.cu
    forward/launch.cpp
    layer/convolution.cu
    layer/gated_norm.cu
    prefill/two_pass/chain_pieces.cu
    prefill/two_pass/launch.cu
    prefill/two_pass/list_chunks.cu
    prefill/two_pass/prepare/bf16.cu
    prefill/two_pass/prepare/f16.cu
    prefill/two_pass/prepare/f32.cu
    prefill/two_pass/scan/sm80/bf16.cu
    prefill/two_pass/scan/sm80/f16.cu
    prefill/two_pass/scan/sm80/f32.cu
    runtime/alarm.cpp
    runtime/device.cpp
    runtime/tensor_map.cpp
    screen/screen.cu)

# For Hopper alone: these use wgmma and TMA.
set(sm90_sources
    backward/sm90/channel_gradients.cu
    backward/sm90/row_map.cu
    backward/sm90/scalar_gradients.cu
    backward/sm90/scan.cu
    backward/sm90/write_gate_gradients.cu
    prefill/fused_sm90/instances/gdn2_bf16.cu
    prefill/fused_sm90/instances/gdn2_bf16_layer.cu
    prefill/fused_sm90/instances/gdn2_bf16_unit_keys.cu
    prefill/fused_sm90/instances/gdn_bf16.cu
    prefill/fused_sm90/instances/gdn_bf16_l2_norm.cu
    prefill/fused_sm90/instances/gdn_bf16_layer.cu
    prefill/fused_sm90/instances/gdn_bf16_unit_keys.cu
    prefill/fused_sm90/instances/gdn_bf16_few_keys.cu
    prefill/fused_sm90/instances/gdn_f16.cu
    prefill/fused_sm90/instances/gdn_f16_few_keys.cu
    prefill/fused_sm90/instances/kda_bf16.cu
    prefill/fused_sm90/instances/kda_bf16_layer.cu
    prefill/fused_sm90/instances/kda_bf16_unit_keys.cu
    prefill/fused_sm90/launch.cu
    prefill/fused_sm90/layer/input_pass.cu
    prefill/fused_sm90/scheduler/find_windows.cu
    prefill/fused_sm90/scheduler/schedule_batch.cu
    prefill/fused_sm90/state/chain_segments.cu
    prefill/fused_sm90/state/copy_initial_states.cu
    prefill/two_pass/scan/sm90/bf16.cu
    prefill/two_pass/scan/sm90/f16.cu
    prefill/two_pass/scan/sm90/f32.cu)

list(TRANSFORM portable_sources PREPEND src/cuda/)
list(TRANSFORM sm90_sources PREPEND src/cuda/)
