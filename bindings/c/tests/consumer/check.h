// Assertions for the tests. A failed one prints the library's last error and exits.
#pragma once
#include <anyccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  ((condition) ? (void)0 \
               : (fprintf(stderr, "%s:%d: %s; last error: %s\n", __FILE__, __LINE__, #condition, anyccl_error_message()), exit(1)))
#define OK(call) CHECK((call) == ANYCCL_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(anyccl_error_message(), words))
#define REFUSED(call, words) FAILS(call, ANYCCL_ERR_INVALID_ARGUMENT, words)
