// Addresses that fault when they are touched.
#pragma once

#ifdef _WIN32
#include <windows.h>
inline void* reserve_addresses(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS); }
inline void release_addresses(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }
#else
#include <sys/mman.h>
inline void* reserve_addresses(size_t bytes) { return mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
inline void release_addresses(void* start, size_t bytes) { munmap(start, bytes); }
#endif
