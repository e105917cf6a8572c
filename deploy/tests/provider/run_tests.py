"""Runs the tests concurrently, because most of their time is the provider's fixed sleeps.

Each argument selects the tests whose names contain it.
"""

import io
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

MAX_CONCURRENT_TESTS = 4


def list_tests(suite):
    if isinstance(suite, unittest.TestCase):
        return [suite]
    return [test for child in suite for test in list_tests(child)]


def run_test(test):
    output = io.StringIO()
    is_successful = unittest.TextTestRunner(stream=output).run(test).wasSuccessful()
    print(f"ok {test.id()}" if is_successful else output.getvalue(), flush=True)
    return is_successful


if __name__ == "__main__":
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part}*" for part in sys.argv[1:]] or None
    with ThreadPoolExecutor(MAX_CONCURRENT_TESTS) as executor:
        results = list(executor.map(run_test, list_tests(loader.discover("."))))
    sys.exit(0 if results and all(results) else 1)
