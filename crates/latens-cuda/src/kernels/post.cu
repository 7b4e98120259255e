// Copies a small result to a slot of host memory, then raises the slot's flag. One warp.

struct Letter {
  const unsigned char* from;
  unsigned char* to;
  unsigned long long bytes;
  volatile unsigned long long* flag;
};

extern "C" __global__ void kernel(const Letter letter) {
  for (unsigned at = threadIdx.x; at < letter.bytes; at += 32) letter.to[at] = letter.from[at];
  __threadfence_system();
  __syncwarp();
  if (threadIdx.x == 0) *letter.flag = 1;
}
