// What cudarc asks of the CUDA driver beyond what anyccl does. It panics if a function is missing, and it calls this one to
// print any error.
#ifndef HIP
extern "C" Status cuGetErrorString(Status status, const char** text) { return cuGetErrorName(status, text); }
#endif
