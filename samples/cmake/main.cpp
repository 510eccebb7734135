// Finds three clusters of points by k-means.
#include "kmeans.h"

#include <cstdio>
#include <memory>
#include <new>
#include <random>
#include <stdexcept>
#include <vector>

class Clusterer {
  public:
    Clusterer() {
        if (!context)
            throw std::bad_alloc();
    }

    // Both vectors hold pairs of coordinates.
    void fit(const std::vector<float> &points, std::vector<float> &centres) {
        for (float shift = 1; shift > 1e-4F;) {
            if (kmeans_step(context.get(), points.size() / 2, centres.size() / 2, points.data(), centres.data(),
                            &shift))
                throw std::runtime_error(tdsl_message(context.get()));
        }
    }

  private:
    std::unique_ptr<tdsl_context, void (*)(tdsl_context *)> context{tdsl_context_create(nullptr), tdsl_context_destroy};
};

int main() {
    const std::vector<float> truth = {1, 1, 8, 2, 4, 9};
    std::mt19937 random;
    std::normal_distribution<float> noise;
    std::vector<float> points(60000);
    for (size_t i = 0; i < points.size(); i++)
        points[i] = truth[i % truth.size()] + noise(random);

    std::vector<float> centres = {3, 3, 5, 3, 4, 5};
    Clusterer().fit(points, centres);
    for (size_t i = 0; i < centres.size(); i += 2)
        std::printf("centre at (%.1f, %.1f)\n", centres[i], centres[i + 1]);
}
