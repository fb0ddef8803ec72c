#include <deltarule/deltarule.h>
#include <deltarule/drop_ins.h>
#include <stdio.h>

static deltarule_tensor one_element(float* data) {
  const deltarule_tensor tensor = {data, DELTARULE_F32, 4, {1, 1, 1, 1}, {1, 1, 1, 1}};
  return tensor;
}

int main(void) {
  float q = 2, k = 3, v = 5, out = 0;
  deltarule_args args = {0};
  args.struct_size = sizeof(args);
  args.q = one_element(&q);
  args.k = one_element(&k);
  args.v = one_element(&v);
  args.out = one_element(&out);
  if (deltarule_forward(&args, NULL) != DELTARULE_OK) {
    puts(deltarule_last_error());
    return 1;
  }
  return out == q * k * v ? 0 : 1;
}
