// Marks the functions that Python calls. Everything else stays inside the library.
#pragma once

#define TW_EXPORT extern "C" __attribute__((visibility("default")))
