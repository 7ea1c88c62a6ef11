#include <kiln/runtime/bundle.h>
#include <kiln/runtime/error.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <fstream>

#include "graph.h"
#include "llama_kernels.h"
#include "model.h"

#ifdef LLAMA_SIMULATED
#include <kiln/runtime/sim/simulator.h>
#endif

namespace {

using kiln::Error;

constexpr const char* usage = R"(usage: llama FOLDER TOKEN... [OPTION...]
Prints the ids of the tokens that follow a prompt, for a Llama checkpoint from Hugging Face.
  --tokens N      the most to generate (16); an end-of-text token stops it sooner
  --cache N       the most tokens in all; by default as many as are needed
  --logits FILE   write the logits that chose each token, as raw float32
  --bundle FILE   prefer the kernels that it has, such as tuned ones
  --benchmark N   time a prompt of N tokens, and decoding after it, on random weights
  --ignore-generation-config
                  take the likeliest token whatever the model's settings, and go on past its end)";

constexpr int64_t most_tokens = 1 << 17;

struct Request {
  std::string folder, logits, bundle;
  std::vector<int64_t> prompt;
  int64_t tokens = 16, cache = 0, benchmark = 0;
  bool ignores_generation_config = false;
  std::vector<int64_t> end_tokens;
};

int64_t number_in(const std::string& word) {
  int64_t number = -1;
  const char* end = std::from_chars(word.data(), word.data() + word.size(), number).ptr;
  if (end != word.data() + word.size() || number < 0 || number > 1 << 24) {
    throw Error("'" + word + "' is not a number from 0 to 2^24");
  }
  return number;
}

Request parse(const std::vector<std::string>& words) {
  if (words.empty() || words[0].starts_with("-")) throw Error(usage);
  Request request{words[0]};
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with("--"))
      request.prompt.push_back(number_in(word));
    else if (word == "--ignore-generation-config")
      request.ignores_generation_config = true;
    else if (++i == words.size())
      throw Error(word + " needs a value");
    else if (word == "--tokens")
      request.tokens = number_in(words[i]);
    else if (word == "--cache")
      request.cache = number_in(words[i]);
    else if (word == "--benchmark")
      request.benchmark = number_in(words[i]);
    else if (word == "--logits")
      request.logits = words[i];
    else if (word == "--bundle")
      request.bundle = words[i];
    else
      throw Error("unknown option " + word);
  }
  return request;
}

void check(const Request& request, const llama::Config& config) {
  if (request.prompt.empty() || request.tokens == 0)
    throw Error("give a prompt, and ask for at least one token");
  if (request.cache > most_tokens)
    throw Error("a cache holds at most " + std::to_string(most_tokens) + " tokens");
  if (std::ssize(request.prompt) + request.tokens > request.cache) {
    throw Error("the prompt's " + std::to_string(request.prompt.size()) + " tokens and " +
                std::to_string(request.tokens) + " more do not fit in a cache of " +
                std::to_string(request.cache));
  }
  if (const int64_t token = std::ranges::max(request.prompt); token >= config.vocabulary) {
    throw Error("token " + std::to_string(token) + " is not in the vocabulary of " +
                std::to_string(config.vocabulary));
  }
}

void generate(const Request& request, llama::Model& model, kiln::Device& device,
              const std::function<void()>& step) {
  std::vector<float> logits;
  model.set_prompt(request.prompt);
  for (int64_t count = 0; count < request.tokens; ++count) {
    count == 0 ? model.prefill(device) : step();
    if (!request.logits.empty()) {
      const std::vector<float> latest = model.logits();
      logits.insert(logits.end(), latest.begin(), latest.end());
    }
    const std::vector<int64_t>& ends = request.end_tokens;
    if (!ends.empty() && std::ranges::count(ends, model.last_token()) > 0) break;
  }
  const std::vector<int64_t> text = model.text();
  for (size_t i = request.prompt.size(); i < text.size(); ++i) {
    std::printf("%s%c", std::to_string(text[i]).c_str(), i + 1 < text.size() ? ' ' : '\n');
  }
  if (request.logits.empty()) return;
  std::ofstream file(request.logits, std::ios::binary);
  file.write(reinterpret_cast<const char*>(logits.data()), std::ssize(logits) * 4);
  if (!file.flush()) throw Error("cannot write " + request.logits);
}

void benchmark(const Request& request, llama::Model& model, kiln::Device& device,
               const std::function<void()>& step) {
  // The median of five rounds. Two come before those, so that the card is as hot as it will be.
  const auto seconds_for = [&](const std::function<void()>& work, int64_t runs) {
    std::vector<double> rounds;
    for (int round = 0; round < 7; ++round) {
      model.set_prompt(request.prompt);
      const auto start = std::chrono::steady_clock::now();
      for (int64_t run = 0; run < runs; ++run) work();
      device.synchronize(nullptr);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (round >= 2) rounds.push_back(taken.count() / static_cast<double>(runs));
    }
    std::ranges::sort(rounds);
    return rounds[2];
  };
  const double prefill = seconds_for([&] { model.prefill(device); }, 1);
  const double decode = seconds_for(step, request.tokens);
  std::printf("%s\nprefill %.3f ms\ndecode %.3f ms a token, %.0f GB/s of weights\n",
              device.name().c_str(), prefill * 1e3, decode * 1e3,
              static_cast<double>(model.weight_bytes()) / decode / 1e9);
}

kiln::Module kernels_for(const Request& request) {
  if (request.bundle.empty()) return llama_kernels::kernels();
  const kiln::Module given = kiln::read_bundle(request.bundle);
  std::vector<kiln::Kernel> kernels;
  for (const kiln::Kernel& own : llama_kernels::kernels().kernels())
    kernels.push_back(given.find(own.name()) != nullptr ? given[own.name()] : own);
  return kiln::Module(std::move(kernels));
}

kiln::Device& open_device() {
#ifdef LLAMA_SIMULATED
  return kiln::simulator();
#else
  return kiln::gpu();
#endif
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (std::ranges::count(words, "--help") > 0) return std::puts(usage) < 0 ? 1 : 0;
  Request request = parse(words);
  const llama::Config config = llama::read_config(request.folder);
  for (int64_t i = 0; i < request.benchmark; ++i)
    request.prompt.push_back(i * 7919 % config.vocabulary);
  if (request.cache == 0) request.cache = std::ssize(request.prompt) + request.tokens;
  check(request, config);
  if (request.benchmark == 0 && !request.ignores_generation_config)
    request.end_tokens = llama::read_end_tokens(request.folder);

  kiln::Device& device = open_device();
  const kiln::Module kernels = kernels_for(request);
  llama::Model model(kernels, device, config,
                     request.benchmark > 0
                         ? llama::random_weights(config, device)
                         : llama::checkpoint_weights(request.folder, config, device),
                     request.cache);
  const auto step = llama::capture(device, [&](kiln::Stream stream) { model.decode(stream); });
  (request.benchmark > 0 ? benchmark : generate)(request, model, device, step);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  const auto* known = dynamic_cast<const Error*>(&error);
  return known == nullptr ? 1 : static_cast<int>(known->kind());
}
