# Builds the programs of `cargo xtask bench` into OUT. docs/performance.md says what each is for.

ifndef OUT
$(error set OUT to the absolute path of the directory to build into)
endif

ARCH := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine)))
STAND_IN := ../stand-in
COMMON := switch.c $(STAND_IN)/common/support.c $(wildcard *.h $(STAND_IN)/common/*.h) Makefile
BUILD = mkdir -p $(@D) && $(CC) -std=gnu11 -O2 -g -Wall -Wextra -Werror -fPIC -fvisibility=hidden -D_GNU_SOURCE \
    -I$(STAND_IN) -o $@ $(filter %.c %.S,$^) -pthread -ldl

.PHONY: all
.DELETE_ON_ERROR:

all: $(OUT)/libmspti_floor.so $(OUT)/calls

$(OUT)/libmspti_floor.so: mspti_floor.c $(STAND_IN)/abi/mspti.h $(COMMON)
	$(BUILD) -shared

$(OUT)/calls: calls.c empty_probes.c callees_$(ARCH).S $(STAND_IN)/trainer/usage.c $(COMMON)
	$(BUILD) -pie -rdynamic
