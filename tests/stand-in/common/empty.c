// The body of a library that only has to exist.
typedef int nothing;
