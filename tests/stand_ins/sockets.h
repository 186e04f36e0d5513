// Sockets between the stand-in NCCL's ranks, by name. On Windows they are TCP's, with the port in a file.
#pragma once
#include <cerrno>
#include <string>

#ifdef _WIN32
#include <winsock2.h>

#include <filesystem>
#include <fstream>

namespace sockets {
inline std::filesystem::path file(const std::string& name) { return std::filesystem::temp_directory_path() / name; }
inline sockaddr_in loopback(unsigned short port) { return {AF_INET, port, {{{127, 0, 0, 1}}}, {}}; }
inline void close(int socket) { closesocket(socket); }
inline void stop_writing(int socket) { shutdown(socket, SD_SEND); }
inline int poll(pollfd* all, size_t count, int milliseconds) { return WSAPoll(all, count, milliseconds); }

inline int ready(int socket) {
  u_long yes = 1;
  ioctlsocket(socket, FIONBIO, &yes);
  return setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, (char*)&yes, sizeof yes), socket;
}

inline int listen(const std::string& name) {
  WSADATA started;
  WSAStartup(0x202, &started);
  int listener = socket(AF_INET, SOCK_STREAM, 0), size = sizeof(sockaddr_in);
  auto own = loopback(0);
  if (bind(listener, (sockaddr*)&own, size) || ::listen(listener, 1024) || getsockname(listener, (sockaddr*)&own, &size)) return -1;
  std::ofstream(file(name)) << own.sin_port;
  return ready(listener);
}

inline int dial(const std::string& name) {
  unsigned short port;
  if (!(std::ifstream(file(name)) >> port)) return -1;
  int link = socket(AF_INET, SOCK_STREAM, 0);
  auto theirs = loopback(port);
  return connect(link, (sockaddr*)&theirs, sizeof theirs) ? (close(link), -1) : ready(link);
}

inline int accept(int listener) { return ready(::accept(listener, nullptr, nullptr)); }
inline long outcome(int moved) { return errno = moved < 0 && WSAGetLastError() != WSAEWOULDBLOCK ? EPIPE : EAGAIN, moved; }
inline long send(int link, const void* from, size_t bytes) { return outcome(::send(link, (char*)from, bytes, 0)); }
inline long receive(int link, void* to, size_t bytes) { return outcome(recv(link, (char*)to, bytes, 0)); }
}  // namespace sockets

#else
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

namespace sockets {
using ::close, ::poll;
inline void stop_writing(int socket) { shutdown(socket, SHUT_WR); }

inline sockaddr_un address(const std::string& name) {
  sockaddr_un address{AF_UNIX, {}};
  return name.copy(address.sun_path + 1, 100), address;
}

inline int listen(const std::string& name) {
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  auto own = address(name);
  return bind(listener, (sockaddr*)&own, sizeof own) || ::listen(listener, 1024) ? -1 : listener;
}

inline int dial(const std::string& name) {
  int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  auto theirs = address(name);
  return connect(link, (sockaddr*)&theirs, sizeof theirs) ? (close(link), -1) : link;
}

inline int accept(int listener) { return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC); }
inline long send(int link, const void* from, size_t bytes) { return ::send(link, from, bytes, MSG_DONTWAIT | MSG_NOSIGNAL); }
inline long receive(int link, void* to, size_t bytes) { return recv(link, to, bytes, MSG_DONTWAIT); }
}  // namespace sockets
#endif
