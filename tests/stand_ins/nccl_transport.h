// How the stand-in NCCL's ranks connect and move data.
#pragma once
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "gpu.h"
#include "sockets.h"
#include "tuner.h"

using namespace std::chrono_literals;

namespace {

// A send to another host is done, as far as its stream knows, once this much or less is left for the proxy thread.
constexpr size_t NETWORK_BUFFER = 1 << 20;

struct Message {
  int peer;
  bool is_send;
  // A send and a receive that differ in kind or in length hang. As in NCCL, neither knows the other's type or op.
  long kind;
  std::function<char*()> memory;
  size_t bytes;
};

// One kernel: local work, messages that progress together, and local work again.
struct Kernel {
  std::vector<std::function<void()>> before, afterwards;
  std::vector<Message> messages;
  // The function and size to ask the tuner about, if this is a collective that NCCL asks about.
  std::optional<std::pair<Function, size_t>> question;
  Plan plan;
  // The connections that the kernel needs, each as a peer and the `Note::Topic` that this end announces.
  std::set<std::pair<int, int>> connections;
};

// What the ranks tell each other outside of kernels.
struct Note {
  enum Topic { SEND, RECEIVE, RING, TREE, IDENTITY, SPLIT };
  int topic;
  long words[4];
};

struct Peer {
  // Each pair is the socket from the peer and the one to it. A receiver announces on a data socket which message it is
  // ready for, and only then is that message sent.
  int data[2] = {-1, -1}, notes[2] = {-1, -1};
  std::multimap<int, Note> unread;
  bool is_remote = false, is_in_process = false;
  std::mutex lock;
  std::deque<Kernel> proxy_queue;
};

struct State {
  int rank, ranks, device;
  bool blocking;
  std::string fault;
  std::deque<Peer> peers;
  std::set<std::pair<int, int>> connections;
  std::atomic<ncclResult_t> status{ncclSuccess};
  std::atomic<bool> aborted{false};
  // Kernels run in the order of their launch, whichever streams they are on.
  std::atomic<long> launched{0}, finished{0};
  long calls = 0;

  ~State() {
    for (auto& peer : peers)
      for (int socket : {peer.data[0], peer.data[1], peer.notes[0], peer.notes[1]}) sockets::close(socket);
  }

  // Waits for the condition, and returns whether it came true before an abort.
  bool await(const std::function<bool()>& condition) {
    while (!aborted && !condition()) std::this_thread::sleep_for(200us);
    return !aborted;
  }

  void hang() {
    await([] { return false; });
  }

  // Opens a socket in each direction with every rank.
  bool meet(const std::string& id, int (Peer::*sockets_of)[2]) {
    auto name = [&](int rank) { return "stand-in-" + id + "-" + std::to_string(rank); };
    int listener = sockets::listen(name(rank)), accepted = 0, dialled = 0;
    if (listener < 0) gpu::violation("a rank joined twice");
    await([&] {
      for (int link; dialled < ranks && (link = sockets::dial(name(dialled))) >= 0;) {
        sockets::send(link, &rank, sizeof rank);
        (peers[dialled++].*sockets_of)[1] = link;
      }
      for (int link, peer; (link = sockets::accept(listener)) >= 0;) {
        long got;
        while ((got = sockets::receive(link, &peer, sizeof peer)) < 0 && errno == EAGAIN) std::this_thread::sleep_for(100us);
        if (got == sizeof peer) (peers[peer].*sockets_of)[0] = link, accepted++;
      }
      return accepted == ranks && dialled == ranks;
    });
    return sockets::close(listener), !aborted;
  }

  void tell(int peer, Note note) { sockets::send(peers[peer].notes[1], &note, sizeof note); }

  // Waits for a note on a topic, or for an abort. A dead peer is waited for like a late one.
  std::optional<Note> hear(int from, int topic) {
    Peer& peer = peers[from];
    auto has_come = [&] {
      for (Note note; sockets::receive(peer.notes[0], &note, sizeof note) == sizeof note;) peer.unread.emplace(note.topic, note);
      return peer.unread.contains(topic);
    };
    if (!await(has_come)) return {};
    return peer.unread.extract(peer.unread.lower_bound(topic)).mapped();
  }

  // Returns every rank's note, or none after an abort.
  std::vector<Note> all_gather(Note own) {
    std::vector<Note> all;
    for (int peer = 0; peer < ranks; peer++) tell(peer, own);
    for (int peer = 0; peer < ranks && !aborted; peer++) all.push_back(hear(peer, own.topic).value_or(own));
    return aborted ? std::vector<Note>() : all;
  }

  // Blocks until each peer has made a call that needs the same connection.
  bool connect(const Kernel& kernel) {
    for (auto [peer, topic] : kernel.connections)
      if (!connections.contains({peer, topic})) tell(peer, {topic, {}});
    for (auto [peer, topic] : kernel.connections)
      if (connections.insert({peer, topic}).second && !hear(peer, topic <= Note::RECEIVE ? 1 - topic : topic)) return false;
    return true;
  }

  // Progresses the messages together, and returns whether all of them completed.
  bool move(const std::vector<Message>& messages, const Plan& plan) {
    struct Lane {
      std::vector<const Message*> queue;
      size_t next = 0, done = 0;
      bool is_ready = false;
    };
    std::map<int, Lane> lanes;
    for (auto& message : messages) lanes[peers[message.peer].data[message.is_send]].queue.push_back(&message);
    while (!lanes.empty()) {
      if (aborted) return false;
      std::vector<pollfd> waiting;
      for (auto entry = lanes.begin(); entry != lanes.end();) {
        auto& [socket, lane] = *entry;
        const Message& message = *lane.queue[lane.next];
        long ours[] = {gpu::clock(), message.kind, (long)message.bytes, plan.method, plan.channels, (long)plan.chunk}, theirs[6];
        ssize_t moved = -1;
        errno = EAGAIN;
        if (!lane.is_ready && !message.is_send) {
          lane.is_ready = (moved = sockets::send(socket, ours, sizeof ours)) > 0;
        } else if (!lane.is_ready) {
          lane.is_ready = (moved = sockets::receive(socket, theirs, sizeof theirs)) > 0;
          if (lane.is_ready && memcmp(ours + 1, theirs + 1, sizeof ours - sizeof(long))) return hang(), false;
          if (lane.is_ready) gpu::clock() = std::max(gpu::clock(), theirs[0]);
        } else if (lane.done < message.bytes) {
          char* at = message.memory() + lane.done;
          size_t left = message.bytes - lane.done;
          moved = message.is_send ? sockets::send(socket, at, left) : sockets::receive(socket, at, left);
          lane.done += std::max<ssize_t>(moved, 0);
        }
        if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) return hang(), false;
        if (lane.is_ready && lane.done == message.bytes) {
          lane.done = lane.is_ready = false;
          if (++lane.next == lane.queue.size()) entry = lanes.erase(entry);
          continue;
        }
        waiting.push_back({decltype(pollfd::fd)(socket), short(message.is_send && lane.is_ready ? POLLOUT : POLLIN), 0});
        entry++;
      }
      if (!waiting.empty()) sockets::poll(waiting.data(), waiting.size(), 2);
    }
    return true;
  }

  bool has_sent_all_but(size_t bytes) {
    for (auto& peer : peers) {
      std::lock_guard held(peer.lock);
      size_t left = 0;
      for (auto& send : peer.proxy_queue) left += send.messages[0].bytes;
      if (left > bytes) return false;
    }
    return true;
  }
};

// Hands a copy of the message to the peer's proxy thread, which runs for as long as it has something to send.
void send_later(const std::shared_ptr<State>& state, Message message, const Plan& plan) {
  auto copy = std::make_shared<std::string>(message.bytes ? message.memory() : "", message.bytes);
  message.memory = [copy] { return copy->data(); };
  Peer& peer = state->peers[message.peer];
  std::lock_guard held(peer.lock);
  peer.proxy_queue.push_back({.messages = {message}, .plan = plan});
  if (peer.proxy_queue.size() > 1) return;
  std::thread([state, &peer] {
    if (const char* delay = getenv("STAND_IN_NETWORK_MS")) std::this_thread::sleep_for(atoi(delay) * 1ms);
    for (std::unique_lock held(peer.lock); !peer.proxy_queue.empty(); peer.proxy_queue.pop_front()) {
      const Kernel& send = peer.proxy_queue.front();
      held.unlock();
      if (!state->move(send.messages, send.plan)) return;
      held.lock();
    }
  }).detach();
}

void run(const std::shared_ptr<State>& state, const Kernel& kernel) {
  if (state->aborted) return;
  for (auto& work : kernel.before) work();
  std::vector<Message> direct;
  for (auto& message : kernel.messages) {
    if (message.is_send && state->peers[message.peer].is_remote) send_later(state, message, kernel.plan);
    else direct.push_back(message);
  }
  if (!state->move(direct, kernel.plan) || !state->await([&] { return state->has_sent_all_but(NETWORK_BUFFER); })) return;
  for (auto& work : kernel.afterwards) work();
  if (kernel.question) gpu::clock() += kernel.plan.microseconds(kernel.question->first);
}

}  // namespace
