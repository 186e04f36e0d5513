// Rust's standard library needs this function of Windows', which Wine 8 lacks.
#include <windows.h>

extern "C" BOOLEAN NTAPI SystemFunction036(void* bytes, ULONG count);

extern "C" BOOL WINAPI ProcessPrng(void* bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
