
// A stand-in for cuDNN, which is appended to mock.c. Its heuristics give the first MOCK_ENGINES of its engines.
#ifdef CUDNN
enum { TENSOR_CORE = 1 << 0, DOWN_CONVERTS = 1 << 1, NARROW_SUMS = 1 << 2, NONDETERMINISTIC = 1 << 4, WINOGRAD = 1 << 5 };
enum { UNHEARD_OF = 1 << 30, COMPILES = 1 << 0 };
enum { RESULTS = 202, ENGINE = 300, CONFIGURATION = 401, WORKSPACE = 402, NUMERICAL = 1303, BEHAVIOUR = 1305 };
enum { PLAN = 5, NOT_SUPPORTED = 3000 };

static const struct {
  int numerical, behaviour, is_refused;
  long workspace;
} engines[] = {
    {TENSOR_CORE | NONDETERMINISTIC},
    {TENSOR_CORE | DOWN_CONVERTS},
    {TENSOR_CORE | NARROW_SUMS},
    {TENSOR_CORE | WINOGRAD},
    {TENSOR_CORE | UNHEARD_OF},
    {TENSOR_CORE, COMPILES},
    {TENSOR_CORE, .is_refused = 1},
    {TENSOR_CORE, .workspace = 1 << 29},
    {0},
    {TENSOR_CORE, .workspace = 1000},
    {TENSOR_CORE},
};

typedef struct {
  int kind, engine;
} Descriptor;

MAKES_HANDLE(cudnnCreate)
#if CUDNN
DOES_NOTHING(cudnnSetStream)
#endif

size_t cudnnGetVersion(void) { return 91400; }
size_t cudnnGetCudartVersion(void) { return setting("CUDART", 13000); }
const char* cudnnGetErrorString(void) { return "the reason"; }
int cudnnBackendDestroyDescriptor(Descriptor* own) { free(own); return 0; }

int cudnnBackendCreateDescriptor(int kind, Descriptor** made) {
  *made = calloc(1, sizeof **made);
  (*made)->kind = kind;
  return 0;
}

int cudnnBackendSetAttribute(Descriptor* own, int name, int type, long count, Descriptor** values) {
  if (name == CONFIGURATION) own->engine = values[0]->engine;
  return 0;
}

int cudnnBackendFinalize(Descriptor* own) {
  return own->kind != PLAN ? 0 : engines[own->engine].is_refused ? NOT_SUPPORTED : STATUS;
}

int cudnnBackendGetAttribute(Descriptor* own, int name, int type, long room, long* count, void* values) {
  *count = 1;
  if (name == WORKSPACE) *(long*)values = engines[own->engine].workspace;
  if (name == ENGINE) (*(Descriptor**)values)->engine = own->engine;
  if (name == RESULTS) {
    if (room > 0) note("heuristics", 0);
    *count = setting("ENGINES", 0);
    for (int at = 0; at < room; at++) ((Descriptor**)values)[at]->engine = at;
  }
  if (name == NUMERICAL || name == BEHAVIOUR) {
    const int notes = name == NUMERICAL ? engines[own->engine].numerical : engines[own->engine].behaviour;
    *count = 0;
    for (int bit = 0; bit < 31; bit++) if (notes >> bit & 1) ((int*)values)[(*count)++] = bit;
  }
  return 0;
}

int cudnnBackendExecute(void* handle, Descriptor* plan) {
  char number[12];
  snprintf(number, sizeof number, "%d", plan->engine);
  note("engine ", number);
  return STATUS;
}
#endif
