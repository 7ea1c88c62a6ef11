#pragma once

#include <atomic>
#include <utility>

namespace kiln::detail {

/// A list that any thread reads without a lock, while one thread at a time adds to its end.
template <class T>
class GrowingList {
 public:
  GrowingList() = default;
  GrowingList(const GrowingList&) = delete;
  GrowingList& operator=(const GrowingList&) = delete;
  ~GrowingList() {
    for (Node* node = head_.load(); node != nullptr;) delete std::exchange(node, node->next.load());
  }

  template <class... Arguments>
  const T& append(Arguments&&... arguments) {
    auto* node = new Node{T(std::forward<Arguments>(arguments)...)};
    tail_->store(node, std::memory_order_release);
    tail_ = &node->next;
    return node->value;
  }

  template <class Predicate>
  const T* find(const Predicate& wanted) const {
    for (const Node* node = head_.load(std::memory_order_acquire); node != nullptr;
         node = node->next.load(std::memory_order_acquire)) {
      if (wanted(node->value)) return &node->value;
    }
    return nullptr;
  }

 private:
  struct Node {
    T value;
    std::atomic<Node*> next = nullptr;
  };

  std::atomic<Node*> head_ = nullptr;
  std::atomic<Node*>* tail_ = &head_;
};

}  // namespace kiln::detail
