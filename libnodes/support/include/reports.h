// Saves the reports of DaCe's instrumentation where the SDFG looks for them, one for each rank.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace shoal {

// DaCe names a report by the millisecond, which ranks would share. So each first writes into a folder of its own.
template <class Report> void save_report(Report& report, const char* program, const char* hash, long rank) {
  namespace fs = std::filesystem;
  const char* chosen = std::getenv("DACE_default_build_folder");
  const fs::path folder = fs::path(chosen ? chosen : ".dacecache") / program / "perf";
  const std::string suffix = "-rank" + std::to_string(rank);
  const fs::path own = folder / ("." + std::to_string(getpid()) + suffix);
  std::error_code ignored;  // a report that cannot be written does not fail the call, as in DaCe
  fs::create_directories(own, ignored);
  report.save(own.c_str(), hash);
  for (const auto& file : fs::directory_iterator(own, ignored))
    fs::rename(file.path(), folder / (file.path().stem().string() + suffix + ".json"), ignored);
  fs::remove(own, ignored);
}

}  // namespace shoal
