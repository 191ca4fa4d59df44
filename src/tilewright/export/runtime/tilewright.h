/* The types that all libraries exported by tilewright share. */
#ifndef TILEWRIGHT_EXPORT_1_H
#define TILEWRIGHT_EXPORT_1_H

#include <stdint.h>

typedef enum tw_status {
  TW_OK = 0,
  TW_BAD_ARGUMENT = 1, /* a null pointer, a size out of range, an unknown name */
  TW_UNSUPPORTED = 2,  /* the library holds no code for this call, or Python would raise */
  TW_BAD_WEIGHTS = 3,  /* the weights file is missing, cut short or of another export */
  TW_DEVICE_ERROR = 4, /* from the driver, or there is no driver or no fitting GPU */
  TW_OUT_OF_MEMORY = 5,
  TW_CALLBACK_ERROR = 6 /* a callback is not set, or has failed */
} tw_status;

#define TW_MAX_RANK 8

/* A tensor, or a number. Strides count elements. */
typedef struct tw_value {
  const char* dtype; /* as torch spells it: "float32". A number is "int", "float" or "bool". */
  void* data;
  int64_t rank;    /* -1 for a number */
  int64_t on_host; /* `data` is in host memory */
  int64_t shape[TW_MAX_RANK];
  int64_t strides[TW_MAX_RANK];
  int64_t integer; /* an "int" or a "bool" */
  double real;     /* a "float" */
} tw_value;

/* Does the work of one torch function, in order with the other work of `stream`. Returns 0 if all
 * went well. */
typedef int (*tw_callback)(void* user, void* stream, const tw_value* values, int32_t count);

/* One parameter, for callers that build their argument list at run time. */
typedef union tw_word {
  void* pointer;
  int64_t integer;
  double real;
} tw_word;

#endif
