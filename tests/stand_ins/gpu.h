// What the stand-in GPU runtime offers to the other stand-ins.
#pragma once
#include <cstddef>
#include <functional>

namespace gpu {
// The calling thread's device, or -1.
int current();
// The card that a device is, or is a partition of.
int card_of(int device);
// Where device memory really is. Null unless the whole range is in one live allocation.
char* backing(const void* address, size_t bytes);
// Whether the stream exists and is on that device.
bool stream_is_on(void* stream, int device);
bool is_capturing(void* stream, int device);
// Runs the task on the stream's thread, or adds it to the graph being captured.
void enqueue(void* stream, int device, std::function<void()> task);
// For a task: its stream's clock, in microseconds. Events read it, and it moves only when it is moved.
long& clock();
// Ends the process: the caller has broken a rule that a real library would punish less predictably.
[[noreturn]] void violation(const char* what);
}  // namespace gpu
