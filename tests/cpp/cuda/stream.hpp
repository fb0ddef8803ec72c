// A stream of the test's own, and graphs captured from it.
#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <memory>

namespace deltarule::test {

using Stream = std::shared_ptr<CUstream_st>;
using Graph = std::shared_ptr<CUgraphExec_st>;

inline Stream new_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return {stream, cudaStreamDestroy};
}

// The global mode fails if `enqueue` synchronises or makes any other call that a graph cannot hold.
template <typename Enqueue>
Graph capture(const Stream& stream, const Enqueue& enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  EXPECT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  enqueue();
  EXPECT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  EXPECT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  return {executable, cudaGraphExecDestroy};
}

}  // namespace deltarule::test
