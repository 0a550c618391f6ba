#!/bin/sh
# Takes the place of conformance.c, to test conformance.sh without a GPU. It claims the peer links
# MOCK_LINKS, and journals an exchange for each transport of MOCK_ROUTES.
case $1 in
  links) echo "$MOCK_LINKS" ;;
  compare) printf 'exchange devices=0,1 bytes=4 route=%s 0>1\n' $MOCK_ROUTES >"${DP_JOURNAL:-/dev/null}" ;;
esac
