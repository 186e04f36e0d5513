// The timing method that every peer benchmark here uses. docs/performance.md describes it.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

using Call = std::function<void(int root)>;
using Clock = std::chrono::steady_clock;

struct Job {
  int rank, ranks;
  std::function<void()> barrier;
  std::function<double(double)> slowest;  // maximum over all ranks
};

inline std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::stringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

// Nanoseconds for ranks 0 and 1 to swap a flag through the file PEERS_PROBE, or 0 without one.
inline double core_distance(const Job& job) {
  static const char* path = std::getenv("PEERS_PROBE");
  if (!path || job.rank > 1) return 0;
  static auto* flags = static_cast<std::atomic<long>*>(
      mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0));
  auto &mine = flags[32 * job.rank], &theirs = flags[32 * (1 - job.rank)];
  auto swap = [&] {
    long turn = mine.load(std::memory_order_relaxed) + 1;
    mine.store(turn, std::memory_order_release);
    while (theirs.load(std::memory_order_acquire) < turn) {}
  };
  double least = 1e9;
  for (int attempt = 0; attempt < 3; attempt++) {
    swap();
    auto start = Clock::now();
    for (int i = 0; i < 200; i++) swap();
    least = std::min(least, std::chrono::duration<double, std::nano>(Clock::now() - start).count() / 200);
  }
  return least;
}

// Microseconds per call on the slowest rank. The root moves on with every call, so
// that a rooted operation cannot run ahead of its receivers.
inline double batch(const Job& job, const Call& call, long calls) {
  job.barrier();
  auto start = Clock::now();
  for (long i = 0; i < calls; i++) call(i % job.ranks);
  return job.slowest(std::chrono::duration<double, std::micro>(Clock::now() - start).count() / calls);
}

// Prints a row op,bytes,us,ns_before,ns_after for each of five batches of about 20 ms.
inline void report(const Job& job, const std::string& op, size_t bytes, Call call, std::vector<float>& input) {
  if (std::getenv("PEERS_REWRITE")) call = [&input, call](int root) { std::fill(input.begin(), input.end(), root + 1.0f), call(root); };
  if (const char* calls = std::getenv("PEERS_WARM_UP")) batch(job, call, std::atol(calls));
  batch(job, call, job.ranks);
  double estimate = batch(job, call, job.ranks);
  long calls = job.ranks * std::clamp<long>(20000 / std::max(estimate, 0.05) / job.ranks, 1, 50000);
  for (int i = 0; i < 2; i++) batch(job, call, calls);
  for (int i = 0; i < 5; i++) {
    double before = core_distance(job), us = batch(job, call, calls), after = core_distance(job);
    if (job.rank == 0) std::printf("%s,%zu,%.3f,%.0f,%.0f\n", op.c_str(), bytes, us, before, after);
  }
  std::fflush(stdout);
}
