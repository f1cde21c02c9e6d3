// A signal tells other blocks that what a warp wrote to scratch memory is ready.
#pragma once
#include "element.cuh"

// Scratch memory is never cleared, so only this mark counts as a message, and its reader removes it. It was drawn at
// random, because the memory may have held a caller's data, and a well-known constant could be among those.
constexpr u64 kMark = 0x80F9D338AF212ABD;

struct Signal {
  u64* address;

  // One whole warp must call this, after its writes.
  __device__ void raise() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(kMark) : "memory");
  }

  __device__ void wait() const {
    u64 seen;
    do asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(address) : "memory");
    while (seen != kMark);
  }

  __device__ void lower() const { asm volatile("st.relaxed.gpu.global.b64 [%0], 0;" ::"l"(address) : "memory"); }
};
