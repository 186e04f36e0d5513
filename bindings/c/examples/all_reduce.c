// Sums an array over all ranks: anyccl run -n 4 -- ./all_reduce
#include <anyccl.h>
#include <stdio.h>

int main(void) {
  anyccl_comm *comm;
  float values[3] = {1, 2, 3};
  anyccl_buffer buffer = anyccl_host(values, 3, ANYCCL_F32);
  if (anyccl_connect(NULL, &comm) || anyccl_all_reduce(comm, &buffer, &buffer, ANYCCL_SUM)) {
    fprintf(stderr, "%s\n", anyccl_error_message());
    return 1;
  }
  printf("rank %d of %d: the first sum is %.1f\n", anyccl_rank(comm), anyccl_size(comm), values[0]);
  anyccl_close(comm);
  return 0;
}
