// Every operation and type, on three processes.
#include "check.h"

static anyccl_comm *comm;
static int rank;

// Describes host memory. The result stays valid for the next three calls.
static anyccl_buffer *ints(int32_t *data, size_t count) {
  static anyccl_buffer recent[4];
  static unsigned next;
  anyccl_buffer *buffer = &recent[next++ % 4];
  *buffer = anyccl_host(data, count, ANYCCL_I32);
  return buffer;
}
#define HOLDS(data, ...) CHECK(!memcmp(data, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})))

static void regular(void) {
  int32_t own = rank + 1, one = own, all[3] = {0}, each[3] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
  OK(anyccl_broadcast(comm, ints(&one, 1), 2));
  CHECK(one == 3);
  OK(anyccl_reduce(comm, ints(&own, 1), rank == 1 ? ints(&one, 1) : NULL, ANYCCL_SUM, 1));
  CHECK(one == (rank == 1 ? 6 : 3));
  OK(anyccl_reduce_scatter(comm, ints(each, 3), ints(&one, 1), ANYCCL_SUM));
  CHECK(one == 30 + 3 * rank);
  OK(anyccl_gather(comm, ints(&own, 1), rank == 2 ? ints(all, 3) : NULL, 2));
  CHECK(rank != 2 || (all[0] == 1 && all[1] == 2 && all[2] == 3));
  all[rank] = -own;
  OK(anyccl_all_gather(comm, ints(all + rank, 1), ints(all, 3)));
  HOLDS(all, -1, -2, -3);
  OK(anyccl_scatter(comm, rank == 1 ? ints(each, 3) : NULL, ints(&one, 1), 1));
  CHECK(one == 10 + rank);
  OK(anyccl_all_to_all(comm, ints(each, 3), ints(all, 3)));
  HOLDS(all, rank, 10 + rank, 20 + rank);
  OK(anyccl_barrier(comm));
  OK(anyccl_synchronize(comm));
}

static void scans(void) {
  int32_t own[2] = {rank + 1, 10 * (rank + 1)}, got[2] = {-1, -1};
  const int32_t sums[4] = {-1, 1, 3, 6};
  OK(anyccl_exclusive_scan(comm, ints(own, 2), ints(got, 2), ANYCCL_SUM));
  HOLDS(got, sums[rank], rank ? 10 * sums[rank] : -1);
  OK(anyccl_scan(comm, ints(own, 2), ints(got, 2), ANYCCL_SUM));
  HOLDS(got, sums[rank + 1], 10 * sums[rank + 1]);
  OK(anyccl_exclusive_scan(comm, ints(own + 1, 1), rank ? ints(got, 1) : NULL, ANYCCL_MAX));
  CHECK(got[0] == (rank ? 10 * rank : 1));
  OK(anyccl_scan(comm, ints(own + 1, 1), ints(own + 1, 1), ANYCCL_AVG));
  OK(anyccl_exclusive_scan(comm, ints(own, 1), ints(own, 1), ANYCCL_SUM));
  HOLDS(own, rank ? sums[rank] : 1, 10 + 5 * rank);
}

static void irregular(void) {
  size_t counts[3] = {2, 0, 1}, offsets[3] = {2, 0, 0}, mine = counts[rank], alike[3] = {mine, mine, mine};
  anyccl_layout packed = anyccl_blocks(counts, NULL, 3), spread = anyccl_blocks(counts, offsets, 3);
  anyccl_layout from_each = anyccl_blocks(alike, NULL, 3);
  int32_t own[2] = {rank + 1, rank + 5}, four[4] = {0}, three[3] = {7, 8, 9 + rank}, six[6] = {0};
  OK(anyccl_all_gather_v(comm, ints(own, mine), ints(four, 4), &spread));
  HOLDS(four, 3, 0, 1, 5);
  OK(anyccl_gather_v(comm, ints(own, mine), rank ? NULL : ints(four, 3), rank ? NULL : &packed, 0));
  CHECK(rank || (four[0] == 1 && four[1] == 5 && four[2] == 3));
  OK(anyccl_scatter_v(comm, rank ? NULL : ints(three, 3), ints(own, mine), rank ? NULL : &packed, 0));
  CHECK(own[0] == (rank == 0 ? 7 : rank == 1 ? 2 : 9));
  OK(anyccl_reduce_scatter_v(comm, ints(three, 3), ints(own, mine), &packed, ANYCCL_SUM));
  CHECK(own[0] == (rank == 0 ? 21 : rank == 1 ? 2 : 30));
  OK(anyccl_all_to_all_v(comm, ints(three, 3), ints(six, 3 * mine), &packed, &from_each));
  if (rank == 0) HOLDS(six, 7, 8, 7, 8, 7, 8);
  if (rank == 2) HOLDS(six, 9, 10, 11, 0);
}

#define REDUCES(type, dtype, op, a, b, c, expected) \
  do { \
    type values[3] = {a, b, c}, result[2] = {0, 77}; \
    anyccl_buffer input = anyccl_host(values + rank, 1, dtype), output = anyccl_host(result, 1, dtype); \
    OK(anyccl_all_reduce(comm, &input, &output, op)); \
    CHECK(result[0] == (type)(expected) && result[1] == 77); \
  } while (0)

static void types_and_ops(void) {
  REDUCES(int8_t, ANYCCL_I8, ANYCCL_MIN, 1, -1, 2, -1);
  REDUCES(uint8_t, ANYCCL_U8, ANYCCL_MAX, 1, 255, 2, 255);
  REDUCES(int16_t, ANYCCL_I16, ANYCCL_MIN, 1, -300, 2, -300);
  REDUCES(uint16_t, ANYCCL_U16, ANYCCL_MAX, 1, 65000, 2, 65000);
  REDUCES(int32_t, ANYCCL_I32, ANYCCL_AVG, -1, -2, -6, -3);
  REDUCES(uint32_t, ANYCCL_U32, ANYCCL_MAX, 1, 4000000000u, 2, 4000000000u);
  REDUCES(int64_t, ANYCCL_I64, ANYCCL_MIN, 1, INT64_MIN, 2, INT64_MIN);
  REDUCES(uint64_t, ANYCCL_U64, ANYCCL_MAX, 1, UINT64_MAX, 2, UINT64_MAX);
  REDUCES(uint16_t, ANYCCL_F16, ANYCCL_SUM, 0x3c00, 0x3c00, 0x3c00, 0x4200);
  REDUCES(uint16_t, ANYCCL_BF16, ANYCCL_SUM, 0x3f80, 0x3f80, 0x3f80, 0x4040);
  REDUCES(float, ANYCCL_F32, ANYCCL_PROD, 0.5f, 3, 4, 6);
  REDUCES(double, ANYCCL_F64, ANYCCL_SUM, 0.5, 3, 4, 7.5);
  REDUCES(uint8_t, ANYCCL_U8, ANYCCL_BIT_AND, 7, 6, 14, 6);
  REDUCES(uint8_t, ANYCCL_U8, ANYCCL_BIT_OR, 7, 6, 14, 15);
  REDUCES(uint8_t, ANYCCL_U8, ANYCCL_BIT_XOR, 7, 6, 12, 13);
}

static void transfers(void) {
  int32_t own = rank, got = -1;
  int source = -1, before = (rank + 2) % 3;
  // The transfers have an added field, as they might in the header of a later release.
  struct {
    anyccl_transfer known;
    size_t added;
  } ring[2] = {{anyccl_sending(ints(&own, 1), (rank + 1) % 3, 4), 0}, {anyccl_receiving(ints(&got, 1), before, 4), 0}};
  ring[0].known.size = ring[1].known.size = sizeof ring[0];
  OK(anyccl_batch(comm, &ring[0].known, 2));
  CHECK(got == before && ring[1].known.source == before && ring[0].known.source == ANYCCL_NO_RANK);
  if (rank == 2) OK(anyccl_send(comm, ints(&own, 1), 1, 9));
  if (rank == 1) OK(anyccl_recv(comm, ints(&got, 1), ANYCCL_ANY_RANK, 9, &source));
  CHECK(rank != 1 || (got == 2 && source == 2));
}

static void overlapping_batches(void) {
  int32_t own[2] = {rank, rank + 10}, got[2] = {-1, -1};
  int next = (rank + 1) % 3, before = (rank + 2) % 3;
  anyccl_buffer sent = *ints(own, 2), half_of_sent = *ints(own + 1, 1), filled = *ints(got, 2);
  anyccl_transfer over_a_send[2] = {anyccl_sending(&sent, next, 0), anyccl_receiving(&half_of_sent, before, 0)};
  anyccl_transfer over_a_receive[2] = {anyccl_receiving(&filled, next, 0), anyccl_receiving(&filled, before, 0)};
  REFUSED(anyccl_batch(comm, over_a_send, 2), "a buffer that is filled overlaps another");
  REFUSED(anyccl_batch(comm, over_a_receive, 2), "a buffer that is filled overlaps another");
  HOLDS(own, rank, rank + 10);

  // Sends may share a buffer. The refused send must not arrive in place of these.
  int32_t other[2];
  own[0] += 100;
  anyccl_transfer apart[4] = {anyccl_sending(&sent, next, 0), anyccl_sending(&sent, before, 0),
                              anyccl_receiving(&filled, before, 0), anyccl_receiving(ints(other, 2), next, 0)};
  OK(anyccl_batch(comm, apart, 4));
  HOLDS(got, before + 100, before + 10);
  HOLDS(other, next + 100, next + 10);
  OK(anyccl_barrier(comm));
}

static void groups(void) {
  anyccl_comm *pair;
  OK(anyccl_split(comm, rank == 1 ? ANYCCL_NO_COLOR : 7, -rank, &pair));
  CHECK((pair == NULL) == (rank == 1));
  if (!pair) return;
  int32_t own = rank + 1;
  OK(anyccl_all_reduce(pair, ints(&own, 1), ints(&own, 1), ANYCCL_SUM));
  CHECK(own == 4 && anyccl_size(pair) == 2 && anyccl_former_rank(pair, 0) == 2);
  CHECK(anyccl_former_rank(pair, 2) == ANYCCL_NO_RANK && anyccl_former_rank(pair, -1) == ANYCCL_NO_RANK);
  anyccl_close(pair);
}

static void unknown_length(void) {
  int32_t values[4] = {rank, rank, 0, 0};
  size_t count = 0;
  int source = ANYCCL_NO_RANK;
  if (rank == 2) OK(anyccl_send(comm, ints(values, 2), 0, 9));
  if (rank != 0) return;
  REFUSED(anyccl_recv_up_to(comm, ints(values, 4), 2, 9, NULL, NULL), "null");
  OK(anyccl_recv_up_to(comm, ints(values, 4), ANYCCL_ANY_RANK, 9, &source, &count));
  CHECK(source == 2 && count == 2);
  HOLDS(values, 2, 2, 0, 0);
}

// Rank 2 connects a second time, as a newcomer to the other two.
static void growing(void) {
  anyccl_comm *pair, *grown;
  REFUSED(anyccl_grow(comm, -1, &grown), "seconds from zero");
  OK(anyccl_split(comm, rank == 2 ? ANYCCL_NO_COLOR : 0, 0, &pair));
  if (pair) {
    OK(anyccl_grow(pair, 60, &grown));
    anyccl_close(pair);
  } else {
    anyccl_config *config;
    OK(anyccl_config_new(&config));
    OK(anyccl_config_set(config, "join", "true"));
    OK(anyccl_connect(config, &grown));
    anyccl_config_free(config);
  }
  CHECK(anyccl_size(grown) == 3 && anyccl_rank(grown) == rank && anyccl_former_rank(grown, 2) == ANYCCL_NO_RANK);
  OK(anyccl_barrier(grown));
  anyccl_close(grown);
}

// All ranks are on one host, where compression is skipped, so the results are exact.
static void compressed(void) {
  float own[3] = {rank, 2 * rank, 3 * rank}, got[3] = {0}, lost[3] = {0};
  anyccl_buffer input = anyccl_host(own, 3, ANYCCL_F32), output = anyccl_host(got, 3, ANYCCL_F32);
  anyccl_buffer residual = anyccl_host(lost, 3, ANYCCL_F32), one = anyccl_host(own, 1, ANYCCL_F32);
  OK(anyccl_all_reduce_compressed(comm, &input, &output, ANYCCL_SUM, ANYCCL_COMPRESS_INT8, &residual));
  CHECK(got[2] == 9);
  OK(anyccl_reduce_compressed(comm, &input, &output, ANYCCL_AVG, 1, ANYCCL_COMPRESS_BF16, NULL));
  CHECK(got[2] == (rank == 1 ? 3 : 9));
  OK(anyccl_reduce_scatter_compressed(comm, &output, &one, ANYCCL_SUM, ANYCCL_COMPRESS_INT8, NULL));
  OK(anyccl_all_gather_compressed(comm, &one, &output, ANYCCL_COMPRESS_INT8, NULL));
  CHECK(got[0] == 7 && got[1] == 14 && got[2] == 21);
  REFUSED(anyccl_all_reduce_compressed(comm, &input, &output, ANYCCL_MAX, ANYCCL_COMPRESS_INT8, NULL), "cannot be compressed");
  REFUSED(anyccl_all_reduce_compressed(comm, &input, &output, ANYCCL_SUM, 0, NULL), "ANYCCL_COMPRESS_INT8");
  REFUSED(anyccl_all_gather_compressed(comm, &one, &output, ANYCCL_COMPRESS_INT8, &residual), "the residual");

  // These bits are 1, and their sum is 3.
  uint8_t e4m3 = 0x38, e5m2 = 0x3c;
  anyccl_buffer first = anyccl_host(&e4m3, 1, ANYCCL_F8E4M3), second = anyccl_host(&e5m2, 1, ANYCCL_F8E5M2);
  OK(anyccl_all_reduce(comm, &first, &first, ANYCCL_SUM));
  OK(anyccl_all_reduce(comm, &second, &second, ANYCCL_SUM));
  CHECK(e4m3 == 0x44 && e5m2 == 0x42);
}

static void shared_memory(void) {
  anyccl_shared_buffer *shared;
  OK(anyccl_shared_buffer_new(comm, 5000 * sizeof(int32_t), &shared));
  int32_t *values = anyccl_shared_buffer_data(shared);
  values[4999] = rank + 1;
  OK(anyccl_all_reduce(comm, ints(values, 5000), ints(values, 5000), ANYCCL_SUM));
  CHECK(values[0] == 0 && values[4999] == 6);
  anyccl_shared_buffer_free(shared);
  REFUSED(anyccl_shared_buffer_new(comm, SIZE_MAX, &shared), "1 TiB");
  CHECK(anyccl_shared_buffer_data(shared) == NULL);
}

int main(void) {
  OK(anyccl_connect(NULL, &comm));
  rank = anyccl_rank(comm);
  CHECK(anyccl_size(comm) == 3 && !strcmp(anyccl_backend(comm), getenv("ANYCCL_BACKEND")));
  regular(), scans(), irregular(), types_and_ops(), transfers(), overlapping_batches(), groups(), shared_memory();
  compressed(), unknown_length(), growing();
  anyccl_close(comm);
  return 0;
}
