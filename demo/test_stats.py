import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_an_odd_count_gives_the_middle_value(self):
        self.assertEqual(median([9, 1, 5]), 5)

    def test_an_even_count_gives_the_mean_of_the_middle_two(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)

    def test_an_outlier_does_not_move_it(self):
        self.assertEqual(median([120, 95, 30_000, 110, 101]), 110)

    def test_one_value_is_its_own_median(self):
        self.assertEqual(median([-7]), -7)

    def test_an_empty_list_is_refused(self):
        with self.assertRaises(ValueError):
            median([])
