// What the stand-in GPU runtime offers to the other stand-ins.
#pragma once
#include <cstddef>
#include <cstdlib>
#include <functional>

namespace gpu {
// The calling thread's device, or -1.
int current();
// The card that a device is, or is a partition of.
int card_of(int device);
// The major compute capability of every device. It is 9 unless STAND_IN_CAPABILITY is set.
inline int major_capability() { return getenv("STAND_IN_CAPABILITY") ? atoi(getenv("STAND_IN_CAPABILITY")) : 9; }
// The host memory behind a device address, or null unless the whole range is in one live allocation.
char* backing(const void* address, size_t bytes);
// Whether the stream exists and is on that device.
bool stream_is_on(void* stream, int device);
bool is_capturing(void* stream, int device);
// Runs the task on the stream's thread, or adds it to the graph being captured.
void enqueue(void* stream, int device, std::function<void()> task);
// The clock of the stream that the calling task runs on, in microseconds. Events read it. It is simulated, and advances
// only when a task adds to it.
long& clock();
// Ends the process: the caller has broken a rule that a real library would punish less predictably.
[[noreturn]] void violation(const char* what);
}  // namespace gpu
