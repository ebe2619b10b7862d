// The plain read that speeds are compared with: each thread ORs together its share of the bytes, as
// one stream or as several distant ones.
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

namespace {

template <int kStreams>
uint64_t read_share(const char* data, int64_t bytes) {
  typedef uint64_t Line __attribute__((vector_size(64)));
  const int64_t apart = bytes / kStreams & -64;
  Line all{}, line;
  for (int64_t at = 0; at < apart; at += sizeof line) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* const from = data + stream * apart + at;
      if (kStreams > 1) __builtin_prefetch(from + 2048, 0, 2);
      std::memcpy(&line, from, sizeof line);
      all |= line;
    }
  }
  return all[0] | all[1] | all[2] | all[3] | all[4] | all[5] | all[6] | all[7];
}

template <int kStreams>
uint64_t read(const char* data, int64_t bytes, int threads) {
  std::vector<uint64_t> results(threads);
  const int64_t share = bytes / threads & -64;
  const auto run = [&](int i) { results[i] = read_share<kStreams>(data + i * share, share); };
  {
    std::vector<std::jthread> helpers;
    for (int i = 1; i < threads; ++i) helpers.emplace_back(run, i);
    run(0);
  }
  uint64_t all = 0;
  for (uint64_t result : results) all |= result;
  return all;
}

}  // namespace

extern "C" {
uint64_t plain_read(const char* data, int64_t bytes, int threads) {
  return read<1>(data, bytes, threads);
}
uint64_t read_4_streams(const char* data, int64_t bytes, int threads) {
  return read<4>(data, bytes, threads);
}
uint64_t read_8_streams(const char* data, int64_t bytes, int threads) {
  return read<8>(data, bytes, threads);
}
}
