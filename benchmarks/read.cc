// The plain read that speeds are compared with: each thread ORs together its share of the bytes.
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

extern "C" uint64_t plain_read(const char* data, int64_t bytes, int threads) {
  typedef uint64_t Line __attribute__((vector_size(64)));
  std::vector<uint64_t> results(threads);
  const auto read_share = [&](int share) {
    const int64_t lines = bytes / sizeof(Line);
    Line all{}, line;
    for (int64_t i = lines * share / threads; i < lines * (share + 1) / threads; ++i) {
      std::memcpy(&line, data + i * sizeof(Line), sizeof(Line));
      all |= line;
    }
    for (int i = 0; i < 8; ++i) results[share] |= all[i];
  };
  {
    std::vector<std::jthread> helpers;
    for (int share = 1; share < threads; ++share) helpers.emplace_back(read_share, share);
    read_share(0);
  }
  uint64_t all = 0;
  for (uint64_t result : results) all |= result;
  return all;
}
